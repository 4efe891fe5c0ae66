import dataclasses
import tomllib
from importlib import resources

import gymnasium as gym
import pytest
from probes import ALL, QUIET, Encoder, assert_same_bits, small

import canter
from canter import Linear, UsageError, parts
from canter.cli.main import main
from canter.config.config import make_config
from canter.config.reading import read_config
from canter.config.writing import to_text
from canter.sweeps.search_spaces import _default_space

CLEAN = """env = "CartPole-v1"
steps = 1_000_000
progress = false

[algorithm]
name = "ppo"
lr = "Linear(1e-3, 0)"
hidden = [32, 32]
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "c.toml").config({})


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("", "", "utf-8-sig"),
        ("\n", "\r\n", "utf-16"),
        ("1_000_000", "1e6", "utf-8"),
        ("1_000_000", '"1M"', "utf-8"),
        ("[algorithm]", "# 20° für 5€\n[algorithm]", "cp1252"),
        ("false", '"False"', "utf-8"),
        ("steps", "Steps", "utf-8"),
        ('[algorithm]\nname = "ppo"', "[Algorithm]\nNAME = 'PPO'", "utf-8"),
        ('"Linear(1e-3, 0)"', "{ start = 0.001, end = 0 }", "utf-8"),
        ("[32, 32]", '"32,32"', "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, old, new, encoding):
    config = read(tmp_path, CLEAN.replace(old, new), encoding)
    assert config == read(tmp_path, CLEAN)
    assert (config.steps, config.algorithm.lr, config.algorithm.epochs) == (
        10**6,
        Linear(1e-3, 0),
        20,
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stesp", "line 2: unknown key 'stesp'. Did you mean 'steps'"),
        ("hidden", "hiden", "line 8: .*Did you mean 'hidden'"),
        ("[32, 32]", "[32, -1]", "line 8: hidden must be at least 1"),
        ("hidden = [32, 32]", "seed = 1", "line 8: seed belongs to the run"),
        ("progress = false", "gamma = 0.9", "line 3: gamma belongs to the algorithm"),
        ("false", "False", "line 3"),
        ("1_000_000", "1M", 'line 2.*in quotes: "1M"'),
        ('"ppo"', "“ppo”", "line 6.*straight quotes"),
        ("progress = false", "STEPS = 5", "given twice"),
        ("progress = false", "version = 3", "has version 3"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(canter.CanterError, match=message):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("name", ALL)
def test_every_config_survives_its_file(name, tmp_path):
    kwargs = {"size": (2, 3), "goal": None, "mode": "none", "nested": {"list": [1.5, "=x\n"]}}
    settings = {
        "env_kwargs": kwargs,
        "label": 'a "b"\n',
        "eval_seeds": [3],
        "n_envs": 2,
        "data": "logs/mine-v0" if small(name).family == "offline" else None,
    }
    config = make_config(
        small(name, lr=Linear(1e-3, 1e-7, 5), max_grad_norm=None), "CartPole-v1", settings
    )
    assert read(tmp_path, to_text(config)) == config


def test_a_runs_own_config_reproduces_it_and_flags_override_it(tmp_path):
    settings = {
        **QUIET,
        "steps": 130,
        "seed": 4,
        "wrappers": [gym.wrappers.TimeAwareObservation],
        "env_kwargs": {"sutton_barto_reward": True},
    }
    run = canter.train(small("ppo", encoder=Encoder), "CartPole-v1", out=tmp_path / "a", **settings)
    assert (
        main(["train", "--config", str(tmp_path / "a/config.toml"), "--out", str(tmp_path / "b")])
        == 0
    )
    assert_same_bits(run.policy, canter.load(tmp_path / "b", allow="probes"))
    main(
        [
            "train",
            "--config",
            str(tmp_path / "a/config.toml"),
            "--out",
            str(tmp_path / "c"),
            "--gamma",
            "0.5",
            "--steps",
            "1e1",
        ]
    )
    changed = read_config(tmp_path / "c/config.toml").config({})
    assert (changed.algorithm, changed.steps, changed.seed) == (
        dataclasses.replace(changed.algorithm, gamma=0.5, epochs=2),
        10,
        4,
    )


def test_a_name_takes_the_preset_and_an_object_is_used_as_given():
    assert (
        make_config("PPO", "CartPole-v1", {}).algorithm
        == canter.preset("ppo", "CartPole-v1")
        != canter.PPO()
    )
    assert (
        make_config(canter.PPO(), "CartPole-v1", {}).algorithm
        == canter.PPO()
        == canter.preset("ppo", "Mine-v0")
    )
    assert canter.preset("sac", "Hopper-v5", gamma=0.98) == canter.SAC(
        lr=1e-3,
        gamma=0.98,
        random_steps=10_000,
        learning_starts=10_000,
        normalize_obs=False,
        normalize_reward=False,
    )


def test_a_made_env_takes_its_preset_too():
    for env in (gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 3)):
        config = make_config("ppo", env, {})
        assert (config.algorithm, config.n_envs) == (canter.preset("ppo", "CartPole-v1"), None)


@pytest.mark.parametrize("env", ["Pendulum", "gymnasium:Pendulum", "gymnasium:Pendulum-v1"])
def test_an_id_takes_its_preset_however_it_is_written(env):
    config, usual = (make_config("sac", each, {}) for each in (env, "Pendulum-v1"))
    assert (config.algorithm, config.steps) == (usual.algorithm, usual.steps)
    assert config.algorithm != canter.SAC()


def test_a_preset_for_a_mistyped_env_says_so(notices):
    for env in ("Hopper-v4", "Reacher-v5", "Mine-v0", "ALE/Pong-v5", "mine:Hoper-v5"):
        canter.preset("ppo", env)
    assert notices == []
    assert canter.preset("ppo", "Hoper-v5") == canter.PPO()
    assert len(notices) == 1 and "Did you mean 'Hopper-v5'" in notices[0]


def test_a_presets_interval_goes_with_its_own_budget():
    configs = [make_config("ppo", "CartPole-v1", {"steps": n}) for n in (None, 100_000, 500)]
    assert [config.eval_every for config in configs] == [25_000, 25_000, 50]


def test_every_preset_and_search_space_is_valid():
    presets = tomllib.loads(resources.files("canter.config").joinpath("presets.toml").read_text())
    for name, entries in presets.items():
        for entry in entries:
            assert make_config(name, entry["envs"][0], {}).steps == entry["run"]["steps"]
    for name in ALL:
        space = _default_space(small(name))
        ends = {key: x[-1] if isinstance(x, list) else x["high"] for key, x in space.items()}
        assert dataclasses.replace(small(name), **ends).lr == ends["lr"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stesp": 5}, "Did you mean 'steps'"),
        ({"lr": 0.1}, r"PPO\(lr=...\)"),
        ({"steps": 0}, "at least 1"),
        ({"device": "gpu"}, "unknown device"),
        ({"device": "cuda:99"}, "is not there"),
        ({"compile": "yes please"}, "unknown compile"),
        ({"if_exists": "resum"}, "Did you mean 'resume'"),
        ({"loggers": "tensorbord"}, "Did you mean 'tensorboard'"),
        ({"callbacks": [print]}, "a callback is an object"),
        ({"callbacks": [type("C", (), {"on_rund": print})()]}, "Did you mean 'on_round'"),
        ({"eval_seeds": [1, 1]}, "only once"),
        ({"eval_env": "Acrobot-v1", "eval_every": 0}, "the policy's observations"),
        ({"stop_at": 5, "eval_every": 0}, "periodic evaluation"),
        ({"algorithm": canter.PPO}, r"Pass PPO\(\)"),
        ({"algorithm": "bc"}, "Pass data"),
        ({"env": None}, "needs an env"),
    ],
)
def test_wrong_usage_is_refused_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        canter.train(
            **{"algorithm": "ppo", "env": "CartPole-v1", "out": tmp_path / "run", **arguments}
        )
    assert not (tmp_path / "run").exists()


def test_a_subclass_has_its_parents_preset_but_for_its_own_defaults():
    @parts.options
    class Mine(canter.PPO):
        epochs: int = 3
        extra: float = 1.0

    tuned = vars(canter.preset("ppo", "CartPole-v1"))
    assert tuned["gamma"] != canter.PPO().gamma and tuned["epochs"] != 3
    assert vars(canter.preset(Mine, "CartPole-v1", extra=2)) == tuned | {"epochs": 3, "extra": 2}
    assert canter.preset("redq", "Hopper-v5") == canter.REDQ()


@pytest.mark.parametrize("body", [{"gamma": 0.5}, {"__annotations__": {"extra": float}}])
def test_a_subclass_whose_options_would_be_ignored_is_refused(body):
    with pytest.raises(canter.UsageError, match="Put @parts.options above it"):
        type("Mine", (canter.PPO,), body)()


@pytest.mark.parametrize(
    ("character", "name"), [("\u00a0", "no-break space"), ("\u200b", "zero width space")]
)
def test_a_character_that_cannot_be_seen_is_named(character, name, tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(f'env = "CartPole-v1"\nsteps ={character}100\n', "utf-8")
    with pytest.raises(canter.UsageError, match=f"line 2.*has a {name}"):
        read_config(path)
