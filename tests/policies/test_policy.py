import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from probes import ONLINE, QUIET, Encoder, classic_env, python, small
from stored_envs import Corridor

import canter
from canter import storage
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.policies.normalizers import Moments


def near_1000(env):
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, lambda obs: obs + 1000, space)


@pytest.mark.slow
def test_last_and_best_act_in_a_new_process_as_they_did_when_saved(tmp_path):
    expected = []
    for name in ONLINE:
        settings = {
            "steps": 200,
            "eval_every": 100,
            "eval_episodes": 1,
            "eval_max_steps": 40,
            "progress": False,
        }
        run = canter.train(
            small(name, normalize_obs=True),
            classic_env(name),
            wrappers=[near_1000],
            out=tmp_path / name,
            **settings,
        )
        obs = 1000 + np.random.default_rng(0).normal(size=(20, run.policy.spec.obs.size))
        assert run.policy.prepare((torch.tensor(obs[:1] * 0 + 1000),))[0].abs().max() < 5
        expected += [
            [policy.act(x).tolist() for x in obs] for policy in (run.policy, run.best_policy)
        ]
    script = f"""
import canter, json, sys, numpy as np
policies = [canter.load(name, best=best) for name in {ONLINE} for best in (False, True)]
draw = lambda p: 1000 + np.random.default_rng(0).normal(size=(20, p.spec.obs.size))
print(json.dumps([[p.act(x).tolist() for x in draw(p)] for p in policies]))
assert "torch._inductor.compile_fx" not in sys.modules
"""
    assert json.loads(python("-c", script, cwd=tmp_path).stdout) == expected


def test_moments_match_numpy_however_the_data_is_split():
    data, moments = np.random.default_rng(0).normal(1e6, 3, (500, 2)), Moments((2,))
    for part in np.split(data, [1, 2, 77]):
        moments.observe(torch.tensor(part))
    np.testing.assert_allclose(
        [moments.mean, moments.variance], [data.mean(0), data.var(0)], rtol=1e-9
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return canter.train(
        small("ppo", encoder=Encoder),
        "CartPole-v1",
        steps=64,
        out=tmp_path_factory.mktemp("run"),
        **QUIET,
    ).path


def test_opening_a_policy_imports_nothing_unasked(folder, tmp_path):
    with pytest.raises(canter.UsageError, match="allow='probes'"):
        canter.load(folder)
    assert canter.load(folder, encoder=Encoder).act(np.ones(4)) == canter.load(
        folder, allow=["probes"]
    ).act(np.ones(4))
    tree = storage.load(folder / "policy.safetensors", kind="policy", version=2)
    tree["description"]["architecture"]["encoder"] = "probes_not:Encoder"
    storage.save(tmp_path / "other", tree, kind="policy", version=2)
    with pytest.raises(canter.UsageError, match="imports nothing unasked"):
        canter.load(tmp_path / "other", allow="probes")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-40], "damaged|cut|truncated"),
        (lambda data: pickle.dumps({"weights": 1}), "pickle|not a"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged|checksum"),
    ],
)
def test_a_bad_policy_file_gets_one_line(folder, tmp_path, spoil, message):
    (tmp_path / "policy").write_bytes(spoil((folder / "policy.safetensors").read_bytes()))
    with pytest.raises(canter.StorageError, match=message):
        canter.load(tmp_path / "policy")


def test_what_is_missing_or_too_new_is_named(folder, tmp_path):
    storage.save(tmp_path / "new", {}, kind="policy", version=3)
    for path, best, message in (
        (tmp_path / "new", False, "version is 3"),
        (tmp_path, False, "not a run folder"),
        (folder, True, "never evaluated"),
    ):
        with pytest.raises(canter.StorageError, match=message):
            canter.load(path, best)


@pytest.mark.parametrize(
    ("obs", "mask", "message"),
    [
        (np.zeros(3), None, r"has shape \(3,\)"),
        ((np.zeros(4), {}), None, r"\(obs, info\)"),
        ("left", None, "does not fit"),
        (np.array([0, np.nan, 0, 0]), None, "NaN"),
        (np.zeros(4), [1, 1, 1], r"has shape \[3\]"),
        (np.zeros(4), [0, 0], "allows no action"),
    ],
)
def test_act_names_what_is_wrong_with_its_input(folder, obs, mask, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.load(folder, allow="probes").act(obs, mask=mask)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": [-np.inf, 0, 0]}, "negative entries"),
        ({"mask": [-(10**9), 0, 0]}, "negative entries"),
        ({"mask": Corridor().action_masks}, "Call it"),
        ({"deterministic": [0, 1, 1]}, "goes by name"),
        ({"deterministic": np.ones(3)}, "goes by name"),
        ({"obs": np.zeros((2, 5, 5, 1)), "mask": np.ones((3, 2))}, r"takes \[2, 3\] for this"),
        ({"obs": np.full((5, 5, 1), 0.5)}, "holds fractions"),
    ],
)
def test_act_refuses_what_it_would_misread(change, message):
    with canter.make_envs(Corridor, 1) as envs:
        policy = small("ppo").build(envs.spec, compile=False).policy
    sound = {"obs": np.full((5, 5, 1), 255.0), "mask": [0, 0, 1]}
    assert policy.act(**sound) == 2
    with pytest.raises(canter.UsageError, match=message):
        policy.act(**sound | change)


def test_act_points_out_bytes_in_an_image_of_fractions_once(notices):
    spec = EnvSpec(Space("box", (5, 5, 1), low=0, high=1), Space("box", (1,), low=-1, high=1))
    policy = small("ppo").build(spec, compile=False).policy
    policy.act(np.full((5, 5, 1), 1.1))
    assert not notices
    for _ in range(2):
        policy.act(np.full((5, 5, 1), 255, np.uint8))
    assert len(notices) == 1 and "holds 255" in notices[0]


@pytest.mark.parametrize("change", [lambda x: x.append(x[1]), lambda x: x.add_module("1", x[0])])
def test_a_policy_whose_layers_changed_is_not_saved_as_another(change, tmp_path):
    spec = EnvSpec(Space("box", (2,)), Space("box", (1,), low=-1, high=1))
    policy = small("ppo").build(spec, compile=False).policy
    change(policy.network.body)
    with pytest.raises(canter.UsageError, match=r"network\.body\.\d is not the layer"):
        policy.save(tmp_path / "policy")
