import json
import logging
import os
import random
import sys
import zipfile

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from exportable import KINDS, TORQUES, VECTOR, build, fitting, observations, spec_of
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import canter
from canter.cli.exporting import export_command
from canter.cli.main import main
from canter.core.specs import EnvSpec
from canter.policies.export.checks import check, examples
from canter.policies.export.graph import Signature

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
extras = pytest.mark.extras
ONNX = pytest.param(".onnx", marks=extras)


def session_of(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path)


def assert_same_actions(policy, path):
    spec, rng = policy.spec, np.random.default_rng(0)
    loaded = session_of(path) if path.suffix == ".onnx" else torch.export.load(path).module()
    for count in (1, 33):
        (obs, mask), shown = observations(spec, count, rng), "action_mask" in spec.obs.children
        leaves, apart = spec.obs.flatten(obs), [] if shown or mask is None else [mask]
        if path.suffix == ".onnx":
            names = [name or "obs" for name, _ in spec.obs.named_leaves] + ["action_mask"]
            found = loaded.run(None, dict(zip(names, [*leaves, *apart], strict=False)))
        else:
            tensors = spec.obs.unflatten([torch.tensor(x) for x in leaves])
            action = loaded(tensors, *map(torch.tensor, apart))
            found = [x.numpy() for x in spec.action.flatten(action)]
        wanted = spec.action.flatten(policy.act(obs, mask=mask))
        for theirs, ours in zip(found, wanted, strict=True):
            np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-5, strict=True)
    assert any(len(np.unique(leaf, axis=0)) > 1 for leaf in wanted)


@extras
@pytest.mark.parametrize(("name", "spec"), list(fitting()))
def test_onnxruntime_gives_every_algorithms_actions(name, spec, tmp_path):
    policy = build(name, spec)
    policy.export(tmp_path / "policy.onnx")
    assert os.listdir(tmp_path) == ["policy.onnx"]
    assert_same_actions(policy, tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [pytest.param(kind, ".onnx", marks=extras) for kind in KINDS]
    + [(kind, ".pt2") for kind in ("nested, mixed", "images", "mask in obs", "own networks")],
)
def test_every_kind_of_space(kind, suffix, tmp_path):
    name, obs, action, mask, changes = KINDS[kind]
    policy = build(name, spec_of(obs, action, mask), **changes)
    policy.export(tmp_path / f"policy{suffix}")
    assert_same_actions(policy, tmp_path / f"policy{suffix}")


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [
        ("combinations", "obs action_mask", "action"),
        ("mask twice", "action_mask observation", "action"),
        ("tuples", "0 1 2", "action.0 action.1 action.2"),
        ("clashing keys", "action linear tanh", "action_"),
        (
            "nested, mixed",
            "arm.joints.0 arm.joints.1 dials lamps level action_mask",
            "action.gear action.grip action.push",
        ),
    ],
)
def test_names(kind, inputs, outputs):
    signature = Signature(spec_of(*KINDS[kind][1:4]))
    assert (list(signature.inputs), list(signature.outputs)) == (inputs.split(), outputs.split())


PLAY = """
import json, sys
import gymnasium, numpy
if sys.argv[1].endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[1])
    act = lambda obs: session.run(["action"], {"obs": obs[None]})[0][0]
else:
    import torch
    module = torch.export.load(sys.argv[1]).module()
    act = lambda obs: module(torch.tensor(obs[None]))[0].numpy()
env = gymnasium.make("Pendulum-v1")
obs, steps, over = env.reset(seed=3)[0], [], False
while not over:
    steps.append([obs.tolist(), act(obs).tolist()])
    obs, _, terminated, truncated, _ = env.step(act(obs))
    over = terminated or truncated
print(json.dumps({"steps": steps, "loaded": [m for m in ("canter", "torch") if m in sys.modules]}))
"""


@pytest.mark.parametrize("suffix", [ONNX, pytest.param(".pt2", marks=extras)])
def test_a_trained_run_plays_an_episode_without_canter(suffix, tmp_path):
    settings = {"out": tmp_path / "run", "compile": False}
    run = probes.learn("ppo", "Pendulum-v1", 32, settings, log_std=0.5)
    out = tmp_path / f"policy{suffix}"
    command = "import sys; from canter.cli.exporting import *; export_command(sys.argv[1:])"
    done = probes.python("-c", command, tmp_path / "run", out)
    assert done.stderr == ""
    assert done.stdout.splitlines()[1:] == [
        "  input  obs: float32 [batch, 3]",
        "  output action: float32 [batch, 1]",
    ]
    assert os.path.dirname(canter.__file__).encode() not in out.read_bytes()
    played = json.loads(probes.python("-c", PLAY, out).stdout)
    obs, action = (np.float32(side) for side in zip(*played["steps"], strict=True))
    assert len(obs) == gym.spec("Pendulum-v1").max_episode_steps
    assert played["loaded"] == ([] if suffix == ".onnx" else ["torch"])
    np.testing.assert_allclose(action, run.policy.act(obs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("suffix", [ONNX, ".pt2", ".c"])
def test_export_is_silent_and_changes_nothing(suffix, tmp_path, capfd, recwarn):
    spec = spec_of(VECTOR, TORQUES)
    policy, twin = (build("ppo", spec, encoder=probes.Encoder) for _ in range(2))
    policy.network.encoding.train()
    modes = [module.training for module in policy.modules()]
    places = [weight.data_ptr() for weight in policy.parameters()]

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = generators()
    policy.export(tmp_path / "new" / f"policy{suffix}")
    assert generators() == before
    assert capfd.readouterr() == ("", "") and not recwarn and not logging.root.manager.disable
    assert [module.training for module in policy.modules()] == modes
    assert [weight.data_ptr() for weight in policy.parameters() if weight.requires_grad] == places
    probes.assert_same_bits(policy, twin)
    obs = np.ones(4, np.float32)
    assert (policy.eval().act(obs, False) == twin.act(obs, False)).all()


FAR = np.array([2**29, 2**30])  # the second is too far out to be scaled to
NO_FLOAT64 = {
    "box": ("sac", VECTOR, TORQUES, {}),
    "whole numbers": ("ppo", VECTOR, Box(FAR + 1, FAR + 8, dtype=np.int64), {}),
    "choices": ("dqn", VECTOR, MultiDiscrete([2, 3], start=[2**30 + 1, 0]), {}),
    "counts, memory": (
        "ppo",
        Dict(n=Box(2**40, 2**40 + 99, (3,), np.int64), x=VECTOR),
        Dict(gear=Discrete(3, start=10), push=TORQUES, slots=Box(-5, 5, (2,), np.int32)),
        {"action_bound": "tanh", "memory": "gru", "memory_inputs": ("action", "reward")},
    ),
}


@extras
@pytest.mark.parametrize(
    ("kind", "suffix"), [*((kind, ".onnx") for kind in NO_FLOAT64), ("counts, memory", ".pt2")]
)
def test_an_env_without_float64_gives_a_file_without_it(kind, suffix, tmp_path):
    name, obs, action, changes = NO_FLOAT64[kind]
    policy, path = build(name, spec_of(obs, action), **changes), tmp_path / f"policy{suffix}"
    policy.export(path)
    if suffix == ".onnx":
        import onnx

        graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
        types = {x.type.tensor_type.elem_type for x in graph.value_info}
        types |= {x.data_type for x in graph.initializer}
        assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types
    else:
        values = [node.meta.get("val") for node in torch.export.load(path).graph.nodes]
        types = {x.dtype for x in values if isinstance(x, torch.Tensor)}
        assert torch.float32 in types and torch.float64 not in types
    if not policy.state_size:
        assert_same_actions(policy, path)


@extras
def test_onnx_file_describes_itself(tmp_path):
    policy = build("ppo", spec_of(VECTOR, Discrete(3), "info"))
    policy.export(tmp_path / "policy.onnx")
    session = session_of(tmp_path / "policy.onnx")
    assert [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("obs", "tensor(float)", ["batch", 4]),
        ("action_mask", "tensor(bool)", ["batch", 3]),
        ("action", "tensor(int64)", ["batch"]),
    ]
    stored = session.get_modelmeta().custom_metadata_map["canter.spec"]
    assert EnvSpec.from_json(json.loads(stored)) == policy.spec


@extras
def test_onnx_file_has_the_ir_version_of_its_opset(tmp_path):
    import onnx

    build("ppo", spec_of(VECTOR, TORQUES)).export(tmp_path / "policy.onnx")
    model = onnx.load(tmp_path / "policy.onnx")
    assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import) == 8


@pytest.mark.parametrize("suffix", [ONNX, pytest.param(".pt2", marks=pytest.mark.slow)])
def test_an_export_does_not_run_without_its_mask(suffix, tmp_path):
    path, obs = tmp_path / f"policy{suffix}", np.zeros((2, 4), np.float32)
    build("dqn", spec_of(VECTOR, Discrete(3), "info")).export(path)
    with pytest.raises((ValueError, TypeError), match="action_mask|tree spec"):
        if suffix == ".onnx":
            session_of(path).run(None, {"obs": obs})
        else:
            torch.export.load(path).module()(torch.tensor(obs))


def test_pt2_holds_no_pickle_and_no_critic_and_takes_keys_in_any_order(tmp_path):
    def critic(inputs, outputs):
        return torch.nn.Sequential(
            torch.nn.Linear(inputs, 20_000), torch.nn.Linear(20_000, outputs)
        )

    policy = build("ppo", spec_of(Dict(a=VECTOR, b=VECTOR), TORQUES), critic=critic)
    policy.export(tmp_path / "policy.pt2")
    assert (tmp_path / "policy.pt2").stat().st_size < 200_000
    with zipfile.ZipFile(tmp_path / "policy.pt2") as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    assert not any(b"data.pkl" in x or b'"use_pickle": true' in x for x in contents)
    obs = {"b": torch.ones(1, 4), "a": torch.zeros(1, 4)}
    action = torch.export.load(tmp_path / "policy.pt2").module()(obs)
    np.testing.assert_allclose(action, policy.act(obs), atol=1e-5)


class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class FixedBatch(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([[0.0]] * len(x))


class Inconstant(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 0.01 * torch.compiler.is_exporting()


class Unusual(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.special.bessel_j1(x))


@pytest.mark.parametrize(
    ("actor", "suffix", "message"),
    [
        (Branching, ".pt2", "cannot export.*data-dependent"),
        (FixedBatch, ".pt2", "cannot export.*batch"),
        (Inconstant, ".pt2", "was not written.*where the policy gives"),
        pytest.param(Inconstant, ".onnx", "was not written.*for action", marks=extras),
        pytest.param(Unusual, ".onnx", "cannot export.*bessel_j1", marks=extras),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_file(actor, suffix, message, tmp_path, capfd):
    path = tmp_path / f"policy{suffix}"
    path.write_bytes(b"old")
    with pytest.raises(canter.CanterError, match=message) as caught:
        build("td3", spec_of(VECTOR, TORQUES), actor=actor).export(path)
    assert "\n" not in str(caught.value) and capfd.readouterr() == ("", "")
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"old"


def verdict(policy, run):
    with torch.no_grad():
        return check(run, policy, Signature(policy.spec), np.random.default_rng(0))


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_the_check_accepts_ties_but_not_a_worse_or_an_illegal_action(name):
    policy = build(name, spec_of(VECTOR, Discrete(1400), "info"))

    def last_legal(inputs):
        return (1399 - inputs[1][:, ::-1].argmax(1),)

    assert "where the policy gives" in verdict(policy, last_legal)
    for weight in policy.parameters():
        weight.data.zero_()
    assert verdict(policy, last_legal) is None
    assert "where the policy gives" in verdict(policy, lambda inputs: (inputs[1].argmin(1),))


@pytest.mark.parametrize(
    ("change", "accepted"),
    [
        (lambda x: x + np.float32(5e-6), True),
        (lambda x: x + np.float32(2e-3), False),
        (lambda x: x * np.nan, False),
        (lambda x: x.astype(np.float64), False),
        (lambda x: x[:1], False),
    ],
)
def test_the_check_allows_rounding_and_nothing_more(change, accepted):
    policy = build("sac", spec_of(VECTOR, TORQUES))
    assert (verdict(policy, lambda inputs: (change(policy.act(*inputs)),)) is None) == accepted


def test_the_check_looks_where_the_normaliser_does_not_clip():
    spec = spec_of(Box(-np.inf, np.inf, (3,)), TORQUES)
    policy, rng = probes.small("ppo").build(spec).policy, np.random.default_rng(0)
    policy.prepare.observe((torch.tensor(rng.normal(1000, 0.1, (100, 3))),))
    (obs,), _ = examples(policy, Signature(spec), 100, rng)
    assert 0.8 < policy.prepare((torch.tensor(obs),))[0].std() < 1.2


def test_refusals(tmp_path, monkeypatch):
    policy = build("td3", spec_of(VECTOR, TORQUES))
    with pytest.raises(canter.UsageError, match=r"\.onnx, or in \.pt2"):
        policy.export(tmp_path / "policy.pt")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(canter.UsageError, match="'onnx' extra"):
        policy.export(tmp_path / "policy.onnx")
    next(policy.parameters()).data.fill_(np.nan)
    with pytest.raises(canter.DivergedError, match="not finite"):
        policy.export(tmp_path / "policy.pt2")
    assert os.listdir(tmp_path) == []


def test_the_command_imports_only_what_it_is_allowed(tmp_path, capsys):
    policy = build("td3", spec_of(VECTOR, TORQUES), encoder=probes.Encoder)
    policy.save(tmp_path / "policy.safetensors")
    arguments = [str(tmp_path / "policy.safetensors"), str(tmp_path / "policy.pt2")]
    with pytest.raises(canter.UsageError, match="--allow probes"):
        export_command(arguments)
    with pytest.raises(canter.UsageError, match="Usage: canter export"):
        export_command(arguments[:1])
    assert main(["export", "--help"]) == 0 and "--best" in capsys.readouterr().out
    assert export_command([*arguments, "--allow", "probes"]) == 0
    assert_same_actions(policy, tmp_path / "policy.pt2")


@pytest.mark.parametrize(
    "space",
    [
        Box(-np.inf, np.inf, (2,), np.float64),
        Box(-np.inf, np.inf, (6, 10, 3), np.float64),
        Box(0, 1, (2, 5, 5)),
        Discrete(100_000, start=7),
    ],
    ids=str,
)
@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.extras)])
def test_inputs_in_awkward_units_export(space, suffix, tmp_path):
    space.seed(0)
    offset = 5e6 if space.dtype == np.float64 else 0
    shown = [space.sample() + offset for _ in range(8)]
    env = probes.Bandit(Box(-1, 1, (1,)), lambda *_: 1, space, shown)
    policy = canter.train(
        probes.small("td3"), lambda: env, steps=66, compile=False, **probes.QUIET
    ).policy
    policy.export(file := tmp_path / f"policy.{suffix}")
    if suffix == "onnx":
        import onnxruntime

        (found,) = onnxruntime.InferenceSession(file).run(["action"], {"obs": np.array(shown)})
    else:
        found = torch.export.load(file).module()(torch.tensor(np.array(shown)))
    np.testing.assert_allclose(found, policy.act(np.array(shown)), atol=1e-5)
    assert len(np.unique(found)) == len(shown)
