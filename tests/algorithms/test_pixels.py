"""Random shifts, the encoder that actor and critics share, and IMPALA's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import QUIET, Elsewhere, Spot, learn, small

import canter
from canter.buffers.gathering import gathered
from canter.nets.convolutional import impala
from canter.ops.images import shifted
from canter.testing import checks

SLOW = pytest.mark.slow


def cropped(image, down, right, axes):
    padding = [(3, 3) if axis in axes else (0, 0) for axis in range(image.ndim)]
    padded = np.pad(image, padding, "edge")
    for axis, offset in zip(axes, (down, right), strict=True):
        padded = padded.take(3 + offset + np.arange(image.shape[axis]), axis)
    return padded


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([(0, 1), (1, 2), (2, 3)]))
def test_a_shift_is_a_crop_of_the_image_padded_with_its_edge(seed, axes):
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 255, (3, *rng.integers(2, 7, 4)), np.uint8)
    offsets = rng.integers(-3, 4, (3, 2))
    found = shifted(torch.tensor(images), torch.tensor(offsets), (axes[0] + 1, axes[1] + 1))
    wanted = [cropped(x, *offset, axes) for x, offset in zip(images, offsets, strict=True)]
    np.testing.assert_array_equal(found, wanted)


def batches(name, env, frame_stack=1, **options):
    """The same rows, with and without shifts."""
    with canter.make_envs(env, frame_stack=frame_stack) as envs:
        pair = [small(name, random_shift=k, buffer_size=99, **options) for k in (2, 0)]
        learners, replay = [x.build(envs.spec) for x in pair], pair[0].make_buffer(envs.spec)
        canter.Collector(learners[0].policy, envs, replay).collect(40)
    return [gathered(x.replay.draw(replay)) for x in learners]


def offsets(moved, plain, axes):
    every = [(down, right) for down in range(-2, 3) for right in range(-2, 3)]
    return [
        next(x for x in every if np.array_equal(after, cropped(before.numpy(), *x, axes)))
        for after, before in zip(moved, plain, strict=True)
    ]


def with_speed():
    space = spaces.Dict(camera=Spot.observation_space, speed=spaces.Box(0, 255, (20,)))
    return TransformObservation(Spot(), lambda x: {"camera": x, "speed": 1.0 * x[:, 0, 0]}, space)


@pytest.mark.parametrize(("frames", "axes"), [(1, (0, 1)), (3, (1, 2))])
def test_each_image_of_a_batch_has_a_shift_of_its_own_and_nothing_else_moves(frames, axes):
    moved, plain = batches("sac", with_speed, frames)
    now, later = (offsets(moved[key][0], plain[key][0], axes) for key in ("obs", "next_obs"))
    assert now != later and {x for pair in now for x in pair} == set(range(-2, 3))
    assert moved.obs[1].equal(plain.obs[1]) and moved.reward.equal(plain.reward)


def test_a_sequence_moves_as_one():
    moved, plain = batches("dqn", lambda: Spot(True), memory="gru")
    found = np.reshape(offsets(moved.window.obs[0], plain.window.obs[0], (0, 1)), (-1, 8, 2))
    later = np.reshape(offsets(moved.next_obs[0], plain.next_obs[0], (0, 1)), (-1, 8, 2))
    assert (found == found[0]).all() and (later == found[0]).all() and found[0].std() > 0


@pytest.mark.parametrize("name", ["sac", "td3", "crossq", "xqc", "tqc", "discretesac"])
def test_one_encoder_runs_once_for_each_step_and_learns_from_the_critics_alone(name):
    env, calls = lambda: Spot(name == "discretesac"), []
    with canter.make_envs(env) as envs:
        options = small(name, buffer_size=99, actor_delay=1) if name[0] != "d" else small(name)
        learner, replay = options.build(envs.spec, compile=False), options.make_buffer(envs.spec)
        canter.Collector(learner.policy, envs, replay).collect(20)
    encoder = learner.policy.network.encoding.encoder
    assert all(x.encoding.encoder is encoder for x in learner.critics)
    assert {*encoder.parameters()} <= {*learner.critic_optimizer.owned}
    assert not {*encoder.parameters()} & {*learner.actor_optimizer.owned}
    before = encoder.parts[0][0].weight.clone()
    for each in (x for x in learner.modules() if isinstance(x, type(encoder))):
        each.register_forward_hook(lambda module, *_: calls.append(module))
    learner.update(replay)
    assert calls == [encoder, encoder] and not before.equal(encoder.parts[0][0].weight)


def test_networks_that_see_different_parts_share_nothing():
    options = {"actor_keys": ["camera"], "buffer_size": 99}
    learner = canter.train(small("sac", **options), with_speed, steps=66, **QUIET).learner
    assert learner.critics[0].encoding is not learner.policy.network.encoding
    with pytest.raises(canter.UsageError, match="share_encoder needs equal"):
        canter.train(small("sac", share_encoder=True, **options), with_speed)


@pytest.mark.parametrize("shared", [True, False])
def test_init_keeps_each_encoder_with_the_networks_that_learned_from_it(shared):
    options = small("sac", buffer_size=99, batch_size=4)
    first = canter.train(replace(options, share_encoder=shared), Spot, steps=68, **QUIET)
    second, image = canter.train(options, Spot, steps=1, init=first, **QUIET), Spot().reset(seed=0)
    assert second.learner.value(image[0]) == first.learner.value(image[0])
    assert (second.learner.critics[0].encoding is second.policy.network.encoding) == shared


def test_impala_has_the_papers_fifteen_convolutions():
    network = impala(3, 64, 64)
    assert sum(type(x) is torch.nn.Conv2d for x in network.modules()) == 15
    convolutions = 448 + 4 * 2320 + 4640 + 9 * 9248
    assert sum(x.numel() for x in network.parameters()) == convolutions + 2049 * 256
    assert impala(1, 21, 17)(torch.zeros(2, 1, 21, 17)).shape == (2, 256)


@SLOW
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xqc", {"random_shift": 2, "hidden": (64, 64), "bottleneck": 50}),
        ("dqn", {"random_shift": 2, "cnn": "impala"}),
        ("ppo", {"cnn": "impala"}),
    ],
)
def test_it_learns_from_pixels_and_its_file_acts_alike(name, options, tmp_path):
    def env():
        return Spot(name != "xqc")

    options |= {"lr": 1e-3, "gamma": 0, "batch_size": 16}
    run = learn(
        name, env, 600 if name == "xqc" else 150, {"eval_episodes": 5, "out": tmp_path}, **options
    )
    assert run.score.mean > 6
    images = np.stack([env().reset(seed=seed)[0] for seed in range(6)])
    np.testing.assert_array_equal(canter.load(tmp_path).act(images), run.policy.act(images))
    run.policy.export(tmp_path / "policy.onnx")  # which is checked against act


@pytest.mark.parametrize(
    "check",
    [
        checks.traces_to_the_bits_of_eager,
        pytest.param(checks.compiles_and_resumes_in_a_new_process, marks=SLOW),
    ],
)
@pytest.mark.parametrize(
    ("name", "options"),
    [("sac", {"prioritized": True}), pytest.param("dqn", {"cnn": "impala"}, marks=SLOW)],
)
def test_the_contract_holds(name, options, check):
    inputs = {"env": "probes:Spot", "env_kwargs": {"discrete": name == "dqn"}}
    options = {"random_shift": 2, "buffer_size": 100, "batch_size": 4, **options}
    checks.Check(check, Elsewhere(name, inputs, **options))()


@pytest.mark.parametrize(
    ("env", "pixels", "reason"), [("Pendulum-v1", 4, "moves images"), (Spot, 18, "side, 18 pixels")]
)
def test_a_shift_that_cannot_be_is_refused(env, pixels, reason):
    with pytest.raises(canter.UsageError, match=reason):
        canter.train(canter.SAC(random_shift=pixels), env)


def test_options_for_images_say_when_there_are_none(notices):
    canter.train(small("sac", cnn="impala", bottleneck=9), "Pendulum-v1", steps=1, **QUIET)
    assert sum("does nothing without an image" in line for line in notices) == 2
