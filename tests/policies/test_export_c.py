"""Exported C gives the policy's actions, for every kind of policy, here and on a Cortex-M4."""

import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from c_programs import SOFT_DOUBLE, Program, arguments, episodes, largest_gap
from exportable import KINDS, TORQUES, VECTOR, Leaky, build, fitting, observations, shaken, spec_of
from gymnasium.spaces import Box, Dict, Discrete
from probes import QUIET, small
from set_envs import Depot
from torch import nn

import canter

SLOW, EXTRAS = pytest.mark.slow, pytest.mark.extras
SEES_ALL = {"memory_inputs": ("action", "reward")}


def exported(policy, folder, on_board=False, **settings):
    policy.export(source := folder / "arm.c")
    assert not re.search(r"double|alloc\(", source.read_text())
    return Program(source, on_board, **settings)


def drawn_steps(policy, count=40):
    """Random observations and rewards as two episodes, and the policy's actions."""
    spec, rng = policy.spec, np.random.default_rng(0)
    batch, masks = observations(spec, count, rng)
    steps, actions, state = [], [], None
    for row in range(count):
        obs = spec.obs.unflatten([x[row] for x in spec.obs.flatten(batch)])
        mask, first = None if masks is None else masks[row], row in (0, count - 5)
        state, reward = (None, 0.0) if first else (state, rng.standard_normal(dtype=np.float32))
        steps.append(arguments(spec, obs, mask, reward, first))
        action, state = policy.step(obs, state, mask=mask, reward=reward)
        actions.append([np.ravel(x) for x in spec.action.flatten(action)])
    return steps, [np.array(leaf) for leaf in zip(*actions, strict=True)]


def assert_acts_alike(program, steps, wanted):
    assert largest_gap(program.play(steps), wanted) <= 1e-5
    assert any(len(np.unique(leaf, axis=0)) > 1 for leaf in wanted)


def marked(cases, quick):
    return [pytest.param(x, marks=() if x in quick else SLOW) for x in cases]


@SLOW
@pytest.mark.parametrize(("name", "spec"), list(fitting()))
def test_every_algorithm(name, spec, tmp_path):
    policy = build(name, spec)
    assert_acts_alike(exported(policy, tmp_path, flags=["-O0"]), *drawn_steps(policy))


def of_kind(kind):
    name, obs, action, mask, changes = KINDS[kind]
    if kind == "stacked frames":  # the compiler takes seconds over each million weights
        obs, changes = Box(0, 255, (4, 64, 64), np.uint8), {"bottleneck": 20}
    return build(name, spec_of(obs, action, mask), **changes)


@pytest.mark.parametrize("kind", marked(KINDS, ["nested, mixed", "mask in obs"]))
def test_every_kind_of_space(kind, tmp_path):
    policy = of_kind(kind)
    assert_acts_alike(exported(policy, tmp_path), *drawn_steps(policy))


PICTURE = Box(0, 255, (20, 20, 3), np.uint8)
NETWORKS = {
    "impala": ("ppo", PICTURE, TORQUES, {"cnn": "impala", "bottleneck": 16}),
    "group norm": ("pqn", PICTURE, Discrete(9), {"bottleneck": 16}),
    "simba": ("sac", VECTOR, TORQUES, {"network": "simba"}),
    "wide": ("sac", Box(-9, 9, (376,), np.float64), TORQUES, {"hidden": (256, 256)}),
    "flow": ("bc", VECTOR, TORQUES, {"flow": True, "flow_steps": 3}),
    "chunks": ("bc", VECTOR, TORQUES, {"flow": True, "flow_steps": 3, "action_chunk": 3}),
    "digits": ("ppo", Discrete(100_000, start=7), TORQUES, {}),
    "counts": ("ppo", Dict(n=Box(10**6, 10**6 + 99, (3,), np.int64)), TORQUES, {}),
    "choices fed back": ("dqn", VECTOR, Discrete(9), {"memory": "gru", **SEES_ALL}),
}


def with_network(kind):
    name, obs, action, changes = NETWORKS[kind]
    return build(name, spec_of(obs, action), **changes)


@SLOW
@pytest.mark.parametrize("kind", NETWORKS)
def test_every_kind_of_network(kind, tmp_path, notices):
    policy = with_network(kind)
    assert_acts_alike(exported(policy, tmp_path), *drawn_steps(policy))
    assert not notices


MEMORIES = {
    **{kind: kind for kind in ("gru", "lstm", "mingru", "transformer")},
    "own": Leaky,
    "GRUCell": nn.GRUCell,
}


def recurrent(memory, **changes):
    options = small("ppo", memory=MEMORIES[memory], **changes)
    return shaken(canter.train(options, "Pendulum-v1", steps=64, compile=False, **QUIET).policy)


@pytest.mark.parametrize("memory", marked(MEMORIES, ["lstm"]))
def test_every_memory_over_whole_episodes(memory, tmp_path):
    policy = recurrent(memory, **SEES_ALL)
    steps, wanted = episodes(policy, gym.make("Pendulum-v1"))
    assert len(steps) == 400
    assert_acts_alike(program := exported(policy, tmp_path), steps, wanted)
    for wrong in ({"first": False}, {"first": True}, {"reward": 0}):
        assert largest_gap(program.play([step | wrong for step in steps]), wanted) > 1e-3


def in_a_depot(name, **changes):
    """Tables, a graph, a sequence, text, a board, and an action that picks rows under a table."""
    env = partial(Depot, dial=name != "rainbow")
    with canter.make_envs(env, 1, workers=0, entities=Depot.ENTITIES) as envs:
        policy = shaken(small(name, normalize_obs=True, **changes).build(envs.spec).policy)
    return policy, *episodes(policy, env(), range(12))


@SLOW
@pytest.mark.parametrize("name", ["ppo", "rainbow", "sac"])
def test_entities_and_text(name, tmp_path):
    policy, steps, wanted = in_a_depot(name)
    assert_acts_alike(exported(policy, tmp_path), steps, wanted)


@SLOW
def test_no_input_leads_outside_an_array_or_to_an_illegal_action(tmp_path):
    policy, steps, _ = in_a_depot("ppo", memory="gru")
    checks = "-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    program, rng = exported(policy, tmp_path, flags=checks), np.random.default_rng(0)
    for step in steps:
        for name, dtype, (size,) in program.inputs:
            if name.startswith("obs"):
                noise = np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype)
                step[name] = noise * np.nan if dtype == "float32" and step["first"] else noise
    found = dict(zip(policy.spec.action.children, program.play(steps), strict=True))
    for step, job, van in zip(steps, found["job"], found["van"], strict=True):
        assert step["action_mask"][job + 1, van]


@SLOW
def test_each_policy_of_a_game_is_told_its_agent(tmp_path):
    settings = {"agent_id": True, "steps": 300, "compile": False, **QUIET}
    policy = canter.train(small("dqn"), "set_envs:Twins", **settings).policy
    (source,) = policy.export(tmp_path / "twins.c")
    steps = [{"first": 1, "obs_obs": 0, "obs_agent_id": number} for number in range(3)]
    assert Program(source).play(steps)[0].ravel().tolist() == [0, 1, 2]
    assert "'twin_2'" in (tmp_path / "twins.h").read_text()


def test_a_large_offset_loses_no_digits_that_a_float_has(tmp_path, notices):
    policy = build("ppo", spec_of(Box(5e6, 5e6 + 8, (3,), np.float64), TORQUES))
    obs = np.float32(5e6 + np.random.default_rng(0).uniform(0, 8, (20, 3)))
    steps = [arguments(policy.spec, x) for x in obs]
    assert_acts_alike(exported(policy, tmp_path), steps, [policy.act(obs)])
    assert len(notices) == 1 and "Subtract its offset" in notices[0]


def test_actions_stay_inside_bounds_that_no_float_equals(tmp_path):
    policy = build("ppo", spec_of(VECTOR, Box(-0.1, 0.1, (2,), np.float64)))
    with torch.no_grad():
        policy.network.body[-1].weight.mul_(100)
    (found,) = exported(policy, tmp_path).play(drawn_steps(policy)[0])
    assert -0.1 <= float(found.min()) < -0.099999 and 0.099999 < float(found.max()) <= 0.1


def drawn(policy):
    return policy, *drawn_steps(policy)


def swinging(memory):
    policy = recurrent(memory, **SEES_ALL)
    return policy, *episodes(policy, gym.make("Pendulum-v1"))


ON_BOARD = {
    "mixed": lambda: drawn(of_kind("nested, mixed")),
    "images": lambda: drawn(with_network("impala")),
    "atoms": lambda: drawn(build("rainbow", spec_of(VECTOR, Discrete(5), "info"))),
    "chunks": lambda: drawn(with_network("chunks")),
    "entities": lambda: in_a_depot("sac"),
    "lstm": lambda: swinging("lstm"),
    "transformer": lambda: swinging("transformer"),
}


@EXTRAS
@pytest.mark.parametrize("kind", ON_BOARD)
def test_a_cortex_m4_gives_the_same_actions_with_no_double(kind, tmp_path):
    policy, steps, wanted = ON_BOARD[kind]()
    assert_acts_alike(program := exported(policy, tmp_path, on_board=True), steps, wanted)
    _, static_ram, symbols = program.linked_alone()
    assert "arm_act" in symbols and not [*filter(SOFT_DOUBLE.fullmatch, symbols)]
    assert not {"malloc", "_malloc_r", "_sbrk"} & {*symbols} and 0 < program.stack_bytes < 1024
    context = re.search(r"context\s+(?:\* )?of ([\d,]+)", (tmp_path / "arm.h").read_text())[1]
    assert 0 <= static_ram - int(context.replace(",", "")) < 128  # newlib's errno


@EXTRAS
def test_a_double_would_be_noticed(tmp_path):
    program = exported(build("td3", spec_of(VECTOR, TORQUES)), tmp_path, on_board=True)
    program.source.write_text(program.source.read_text().replace("tanhf(", "(float)tanh((double)"))
    assert [*filter(SOFT_DOUBLE.fullmatch, program.linked_alone()[2])]
