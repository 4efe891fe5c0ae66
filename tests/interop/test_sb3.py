import base64
import io
import json
import os
import pickle
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn

import canter
from canter.interop.sb3 import from_sb3
from canter.interop.sb3_files import as_array, read_zip, unpickled
from canter.nets.layers import ACTIVATIONS

extras = pytest.mark.extras
VECTOR, TORQUES = Box(-3, 3, (4,)), Box(np.float32([2, -1, 0]), np.float32([6, 0, 0.5]))


def env_of(obs, action):
    obs.seed(0)
    return probes.Bandit(action, lambda *_: 0.0, obs, [obs.sample()])


def saved(tmp_path, name, env, policy="MlpPolicy", settings=None, **policy_kwargs):
    """A real model with weights far from where they start, and its zip."""
    import stable_baselines3

    small = {"n_steps": 64} if name in ("PPO", "A2C") else {"buffer_size": 10}
    model = getattr(stable_baselines3, name)(
        policy, env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **small, **(settings or {})
    )
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight += torch.randn_like(weight) * (
                weight.shape[1] ** -0.5 if weight.ndim > 1 else 0.1
            )
    model.save(tmp_path / "model")
    return model, tmp_path / "model.zip"


def assert_same_actions(model, policy, space, prepare=lambda obs: obs):
    obs = np.stack([space.sample() for _ in range(200)])
    wanted = model.predict(prepare(obs), deterministic=True)[0]
    assert len(np.unique(wanted, axis=0)) > 1
    np.testing.assert_allclose(policy.act(obs), wanted, rtol=0, atol=1e-5)


@extras
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "obs", "action", "options"),
    [
        ("PPO", VECTOR, TORQUES, {}),
        ("PPO", Box(-1, 1, (5, 3), np.float64), Box(-2, 3, (2, 3)), {"net_arch": []}),
        ("PPO", Discrete(9), MultiDiscrete([2, 4]), {"net_arch": {"pi": [8, 7, 6], "vf": [3]}}),
        ("PPO", MultiBinary((2, 3)), MultiBinary(4), {"share_features_extractor": False}),
        ("PPO", Box(0, 4, (6,), np.uint8), TORQUES, {}),
        ("PPO", Box(0, 255, (8, 6, 3), np.uint8), TORQUES, {}),
        ("PPO", Box(0, 255, (3, 20, 20), np.uint8), TORQUES, {}),
        ("PPO", Box(0, 255, (4, 3, 2), np.uint8), TORQUES, {}),
        ("PPO", Box(0, 255, (6, 6, 3), np.uint8), Discrete(9), {"normalize_images": False}),
        ("A2C", MultiDiscrete([3, 4]), Discrete(5), {}),
        ("A2C", Box(0, 1, (6, 6, 4), bool), TORQUES, {}),
        ("DQN", VECTOR, Discrete(5), {}),
        ("DQN", VECTOR, Discrete(5), {"net_arch": [8] * 7}),
        ("TD3", VECTOR, TORQUES, {}),
        ("DDPG", Discrete(5), TORQUES, {"net_arch": []}),
        ("SAC", VECTOR, TORQUES, {}),
        ("SAC", VECTOR, Box(-1, 1, (2, 2)), {"net_arch": {"pi": [9], "qf": [4, 4]}}),
        *(
            ("SAC", VECTOR, TORQUES, {"activation_fn": cls, "net_arch": [8]})
            for cls in ACTIVATIONS.values()
        ),
    ],
)
def test_an_import_gives_the_models_actions(name, obs, action, options, tmp_path, notices):
    model, path = saved(tmp_path, name, env_of(obs, action), **options)
    assert_same_actions(model, from_sb3(path, env_of(obs, action)), obs)
    assert notices == []


@extras
@pytest.mark.parametrize(
    ("name", "action"), [("PPO", Box(-10, 30, (2,))), ("PPO", MultiBinary(3)), ("SAC", TORQUES)]
)
def test_an_import_samples_as_the_model_does(name, action, tmp_path):
    model, path = saved(tmp_path, name, env_of(VECTOR, action))
    obs = np.full((20_000, 4), 0.5, np.float32)
    ours, theirs = from_sb3(path, env_of(VECTOR, action)).act(obs, False), model.predict(obs)[0]
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=0.05)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.05)


@extras
@pytest.mark.parametrize(
    ("name", "env", "algorithm"),
    [
        ("PPO", "Pendulum-v1", probes.small("ppo", normalize_obs=False, lr=0)),
        ("DQN", "CartPole-v1", probes.small("dqn", lr=0)),
        ("TD3", "Pendulum-v1", probes.small("td3", lr=0)),
        ("SAC", "Pendulum-v1", probes.small("sac", lr=0)),
    ],
)
def test_an_import_is_an_ordinary_policy(name, env, algorithm, tmp_path):
    model, _ = saved(tmp_path, name, env, net_arch=[16])
    state = torch.get_rng_state()
    policy = from_sb3(tmp_path / "model", env)
    assert torch.equal(state, torch.get_rng_state())

    score = canter.evaluate(policy, env, 2)
    for other in (model, lambda obs: model.predict(obs, deterministic=True)[0]):
        np.testing.assert_allclose(canter.evaluate(other, env, 2).returns, score.returns, rtol=1e-3)

    policy.save(tmp_path / "policy.safetensors")
    probes.assert_same_bits(canter.load(tmp_path / "policy.safetensors"), policy)
    run = canter.train(algorithm, env, steps=72, init=policy, compile=False, **probes.QUIET)
    assert_same_actions(model, run.policy, model.observation_space)

    policy.export(tmp_path / "policy.pt2")
    obs = np.ones((1, *model.observation_space.shape), np.float32)
    action = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(obs))
    np.testing.assert_allclose(action, model.predict(obs, deterministic=True)[0], atol=1e-5)


@extras
def test_vec_normalize(tmp_path, notices):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model, path = saved(tmp_path, "PPO", envs)
    model.learn(64).save(path)
    given = {"obs_mean": envs.obs_rms.mean, "obs_var": envs.obs_rms.var}
    policy = from_sb3(path, "Pendulum-v1", **given)
    assert_same_actions(model, policy, model.observation_space, envs.normalize_obs)
    assert notices == []
    assert "was trained under VecNormalize" in refusal(path, "Pendulum-v1")
    for change in ({"obs_var": None}, {"obs_mean": np.zeros(2)}, {"obs_var": -np.ones(3)}):
        with pytest.raises(canter.UsageError, match=f"{next(iter(change))} is"):
            from_sb3(path, "Pendulum-v1", **{**given, **change})


def trained(tmp_path, name, make, **normalizing):
    """A model that has taken steps, under ``VecNormalize`` if there are settings for one."""
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = DummyVecEnv([make])
    envs = VecNormalize(envs, **normalizing) if normalizing else envs
    model, path = saved(tmp_path, name, envs, net_arch=[16])
    model.learn(64).save(path)
    return model, path, envs


@extras
@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "TD3", "DDPG", "SAC"])
@pytest.mark.parametrize("settings", [{"norm_obs": True}, {"clip_obs": 1.5, "epsilon": 0.1}])
def test_a_normalised_model_is_refused_until_its_normalizer_is_given(name, settings, tmp_path):
    env = "MountainCar-v0" if name == "DQN" else "Pendulum-v1"
    model, path, envs = trained(tmp_path, name, lambda: gym.make(env), **settings)
    assert "normalizer=" in refusal(path, env)
    policy = from_sb3(path, env, normalizer=envs)
    assert_same_actions(model, policy, model.observation_space, envs.normalize_obs)


@extras
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_plain_model_is_asked_about_only_where_its_zip_cannot_tell(tmp_path):
    def pendulum(dtype=np.float32):
        return gym.wrappers.DtypeObservation(gym.make("Pendulum-v1"), dtype)

    doubles = partial(pendulum, np.float64)
    for name, make, settings in [
        ("PPO", pendulum, {}),
        ("SAC", doubles, {}),
        ("SAC", pendulum, {"norm_obs": False}),
    ]:
        model, path, _ = trained(tmp_path, name, make, **settings)
        assert_same_actions(model, from_sb3(path, make), model.observation_space)
    assert "may have been" in refusal(trained(tmp_path, "SAC", doubles, norm_obs=True)[1], doubles)
    model, path, _ = trained(tmp_path, "SAC", pendulum)
    assert "may have been" in refusal(path, pendulum)
    assert_same_actions(model, from_sb3(path, pendulum, normalizer=False), model.observation_space)
    with pytest.raises(canter.UsageError, match="VecNormalize.load"):
        from_sb3(path, pendulum, normalizer="vec_normalize.pkl")


@extras
def test_gymnasiums_normalizer(tmp_path):
    wrapper = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    model, path, _ = trained(tmp_path, "PPO", lambda: wrapper)
    wrapper.update_running_mean = False
    assert "NormalizeObservation" in refusal(path, "Pendulum-v1")
    policy = from_sb3(path, "Pendulum-v1", normalizer=wrapper)
    assert_same_actions(model, policy, wrapper.env.observation_space, wrapper.observation)


@extras
def test_an_import_needs_no_mask_and_obeys_one(tmp_path):
    model, path = saved(tmp_path, "PPO", "Taxi-v4")
    policy = from_sb3(path, "Taxi-v4")
    assert_same_actions(model, policy, model.observation_space)
    assert [policy.act(7, mask=mask) for mask in np.eye(6)] == list(range(6))
    assert canter.evaluate(policy, "Taxi-v4", 2).mean >= -200  # an illegal step costs 10


@extras
def test_nothing_that_a_pickle_names_is_looked_up(tmp_path):
    model, path = saved(tmp_path, "PPO", "CartPole-v1", activation_fn=nn.ELU)
    script = (
        "import sys, canter.interop.sb3 as sb3\n"
        "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and sys.exit(3))\n"
        "print(sb3.from_sb3(sys.argv[1], 'CartPole-v1').act([1, 0, 0, 1]))\n"
        "assert 'stable_baselines3' not in sys.modules"
    )
    wanted = model.predict(np.float32([1, 0, 0, 1]), deterministic=True)[0]
    assert int(probes.python("-c", script, path).stdout) == wanted


def refusal(path, env, kind=canter.UsageError):
    with pytest.raises(kind) as caught:
        from_sb3(path, env)
    assert "\n" not in str(caught.value) and str(path) in str(caught.value)
    return str(caught.value)


@extras
def test_other_policies_are_refused(tmp_path):
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.common.torch_layers import FlattenExtractor

    class Doubling(FlattenExtractor):
        def forward(self, obs):
            return 2 * obs

    class Own(ActorCriticPolicy):
        pass

    for obs, arguments, message in [
        (Box(0, 255, (36, 36, 3), np.uint8), {"policy": "CnnPolicy"}, "a CNN"),
        (Dict(a=VECTOR), {"policy": "MultiInputPolicy"}, "multi-input"),
        (VECTOR, {"settings": {"use_sde": True}}, "gSDE"),
        (VECTOR, {"features_extractor_class": Doubling}, "Doubling"),
        (VECTOR, {"policy": Own}, "a policy class from"),
        (VECTOR, {"activation_fn": nn.PReLU}, "PReLU"),
        (VECTOR, {"activation_fn": lambda: nn.LeakyReLU(0.3)}, "lambda"),
        (Discrete(3, start=1), {}, "does not start at 0"),
    ]:
        _, path = saved(tmp_path, "PPO", env_of(obs, TORQUES), **arguments)
        assert message in refusal(path, env_of(obs, TORQUES))


@extras
def test_another_env_is_refused(tmp_path):
    _, path = saved(tmp_path, "PPO", env_of(VECTOR, TORQUES))
    assert "on observations Box(-3, 3, (4,)" in refusal(path, "Pendulum-v1")
    assert "the env's are Discrete(2)" in refusal(path, "CartPole-v1")
    assert "on actions" in refusal(path, env_of(VECTOR, Box(-1, 1, (3,))))
    assert "on observations" in refusal(path, env_of(Dict(a=VECTOR), TORQUES))
    assert "normalizer=False" in refusal(path, env_of(Box(-5, 5, (4,)), TORQUES))
    from_sb3(path, env_of(Box(-5, 5, (4,)), TORQUES), normalizer=False)
    _, path = saved(tmp_path, "PPO", env_of(VECTOR, MultiDiscrete([2, 3])))
    assert "MultiDiscrete([2, 3])" in refusal(path, env_of(VECTOR, MultiDiscrete([3, 2])))


def archive_of(state, **data):
    """A zip in their layout, made without them."""
    inner, outer = io.BytesIO(), io.BytesIO()
    torch.save(state, inner)
    described = {name: {} for name in ("policy_class", "observation_space", "action_space")}
    with zipfile.ZipFile(outer, "w") as archive:
        archive.writestr("data", json.dumps({**described, **data}))
        archive.writestr("policy.pth", inner.getvalue())
    return outer.getvalue()


def test_tensors_are_read_as_torch_wrote_them(tmp_path):
    flat = torch.arange(70_000.0)
    state = nn.Sequential(*(nn.Linear(2, 3) for _ in range(40)), nn.BatchNorm1d(3)).state_dict()
    state.update(view=flat[66_000:66_006].reshape(2, 3).T, double=torch.rand(2, 1, 2, 2).double())
    (tmp_path / "model.zip").write_bytes(archive_of(state))
    _, weights = read_zip(tmp_path / "model.zip")
    assert list(weights) == list(state)
    for name, tensor in state.items():
        np.testing.assert_array_equal(weights[name], tensor.double().numpy(), strict=True)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def entry(pickled):
    kind = "<class 'gymnasium.spaces.box.Box'>"
    return {":type:": kind, ":serialized:": base64.b64encode(pickled).decode(), "dtype": "float32"}


@pytest.mark.parametrize("protocol", [4, 5])
def test_arrays_are_read_as_numpy_pickled_them(protocol):
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    views = cube, cube.T, cube.transpose(1, 2, 0), cube[:, ::2], cube.astype(">f8"), cube > 3
    for array in (*views, np.int64(7), 7):
        np.testing.assert_array_equal(
            as_array(unpickled(entry(pickle.dumps(array, protocol)))), array
        )


def test_weights_that_are_more_than_tensors_are_refused_and_not_run(tmp_path):
    for weight, message in [
        (MakesFolder(tmp_path / "made"), "mkdir"),
        ([1.0], "not a tensor"),
        (torch.zeros(1).expand(10**6, 10**6), "larger than its storage"),
    ]:
        (tmp_path / "model.zip").write_bytes(archive_of({"weight": weight}))
        assert message in refusal(tmp_path / "model.zip", "CartPole-v1", canter.StorageError)
    assert not (tmp_path / "made").exists()


def test_code_in_a_space_is_refused_and_not_run(tmp_path):
    made = tmp_path / "made"
    calling, pointing = Box(0, 1, (1,)), Box(0, 1, (1,))
    calling.low, pointing.low = MakesFolder(made), np.array([MakesFolder(made)])
    for pickled in (
        *map(pickle.dumps, (MakesFolder(made), calling, pointing)),
        f"(S'{made}'\nios\nmkdir\n.".encode(),
        f"cbuiltins\nexec\n(S'import os; os.mkdir(\"{made}\")'\ntR.".encode(),
        pickle.dumps(VECTOR)[:99],
    ):
        (tmp_path / "model.zip").write_bytes(archive_of({}, observation_space=entry(pickled)))
        assert "not those of an" in refusal(
            tmp_path / "model.zip", "CartPole-v1", canter.StorageError
        )
        assert not made.exists()


def test_bad_files_give_one_line(tmp_path):
    whole, other, path = archive_of({"x": torch.ones(99)}), io.BytesIO(), tmp_path / "model.zip"
    torch.save({}, other)
    assert "does not exist" in refusal(path, "CartPole-v1", canter.StorageError)
    for contents, message in [
        (b"", "is empty"),
        (whole[: len(whole) // 2], "cut short"),
        (whole.replace(np.float32(1).tobytes(), np.float32(2).tobytes()), "damaged"),
        (pickle.dumps({}), "not a zip"),
        (other.getvalue(), "holds no 'data'"),
        (archive_of({}, action_space=None), "does not describe its action_space"),
        (whole, "not those of an MlpPolicy"),
    ]:
        path.write_bytes(contents)
        assert message in refusal(path, "CartPole-v1", canter.StorageError)
    with pytest.raises(canter.UsageError, match=r"model\.save"):
        from_sb3(object(), "CartPole-v1")


@pytest.mark.extras
@pytest.mark.parametrize("kind", ["recurrent", "normalized"])
def test_a_model_plays_as_it_does_in_its_own_library(kind):
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    envs = make_vec_env("Pendulum-v1")
    if kind == "recurrent":
        model = RecurrentPPO("MlpLstmPolicy", envs, seed=0, policy_kwargs={"lstm_hidden_size": 8})
    else:
        envs = VecNormalize(envs, norm_reward=False)
        model = PPO("MlpPolicy", envs, seed=0, n_steps=64).learn(64)
        envs.training = False
    model.policy.action_net.weight.data *= 300
    theirs = []
    for seed in (5, 6):
        envs.seed(seed)
        theirs.append(evaluate_policy(model, envs, 1)[0])
    assert canter.evaluate(model, "Pendulum-v1", seeds=[5, 6]).returns == pytest.approx(theirs)
    recorded = canter.record(model, "Pendulum-v1", episodes=1)
    state, seen = None, envs.normalize_obs if kind == "normalized" else np.array
    for obs, action in zip(recorded.obs[0][:9], recorded.action[0], strict=False):
        wanted, state = model.predict(seen(obs), state, deterministic=True)
        assert action == pytest.approx(wanted)
