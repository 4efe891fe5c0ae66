"""What ``auto`` chooses, what overrides it, and that its choice stays with the run."""

import re
import tomllib
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from games import Mixed, Nim
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import QUIET, Bandit, Chain, Dial, StopAt, assert_same_bits

import canter
from canter.cli.main import main
from canter.config import auto
from canter.config.config import make_config
from canter.config.registry import algorithm_class
from canter.config.writing import to_table
from canter.core.gym_spaces import to_space
from canter.core.specs import EnvSpec
from canter.run.auto import decide

BOX, FREE, FOUR = spaces.Box(0, 5, (2,)), spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(4)
CAMERA, BOARD = spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.MultiBinary((10, 10, 4))
TINY = {"hidden": (8,), "batch_size": 8}


def chosen(env, options=None, **settings):
    return decide(make_config("auto", env, settings, options or {}))


def name_of(config):
    return type(config.algorithm).__name__


def bandit(actions, observations=BOX):
    return partial(Bandit, actions, lambda *_: 0, observations, [observations.sample()])


@pytest.mark.parametrize(
    ("actions", "observations", "steps", "wanted"),
    [
        (BOX, BOX, 1_000_000, "XQC"),
        (BOX, BOX, 1_000_001, "PPO"),
        (BOX, CAMERA, 100_000, "SAC"),
        (Dial.action_space, BOX, 100_000, "XQC"),
        (spaces.Tuple([BOX, spaces.Discrete(33)]), BOX, 100_000, "PPO"),
        (FREE, BOX, 100_000, "PPO"),
        (FOUR, BOX, 100_000, "DQN"),
        (FOUR, BOX, 5_000_000, "PPO"),
        (FOUR, BOARD, 5_000_000, "PQN"),
        (spaces.MultiDiscrete([5] * 4), BOX, 100_000, "PPO"),
    ],
)
def test_it_follows_the_table(actions, observations, steps, wanted):
    config = chosen(bandit(actions, observations), steps=steps)
    assert name_of(config) == wanted
    assert getattr(config.algorithm, "random_shift", 0) == 3 * (observations is CAMERA)


def test_the_manual_shows_each_algorithm_and_limit_of_the_table():
    page = (Path(__file__).parents[2] / "docs" / "auto.md").read_text("utf-8")
    numbers = set(re.findall(r"\d[\d,]*\d", page))
    limits = auto.MOST_REPLAYED, auto.MOST_UPDATES, auto.FEW_VALUES, auto.FEW_ACTIONS
    assert {f"{x:,}" for x in (*limits, auto.CAMERA_SIDE, auto.LONG_EPISODE)} <= numbers
    assert all(f"| {algorithm_class(name).__name__} " in page for name in auto.CANDIDATES)


@settings(max_examples=60)
@given(
    st.sampled_from([BOX, FREE, FOUR, Dial.action_space, spaces.MultiBinary(20)]),
    st.sampled_from([BOX, CAMERA, BOARD, spaces.Box(0, 255, (240, 320, 3), np.uint8)]),
    st.integers(0, 11).flatmap(lambda power: st.integers(10**power, 10 ** (power + 1))),
    st.none() | st.integers(1, 199),
    st.none() | st.integers(1, 8192),
)
def test_every_choice_is_a_valid_algorithm(actions, observations, steps, length, n_envs):
    spec = EnvSpec(to_space(observations), to_space(actions))
    for choice in auto.choices(auto.Problem(spec, steps, length, n_envs)):
        algorithm = algorithm_class(choice.algorithm)(**choice.options)
        assert 0.95 <= algorithm.gamma <= 0.99 and n_envs in (None, choice.n_envs)
        assert getattr(algorithm, "rollout_steps", 10**9) >= 16 * choice.n_envs


@pytest.mark.parametrize(
    ("env", "gamma"),
    [
        (partial(Chain, BOX, 100), 0.98),
        (partial(Chain, BOX, 80, terminates=True), 0.975),
        (partial(Chain, BOX, 5), 0.95),
        (partial(Chain, BOX, 10**9), 0.99),
        ("CartPole-v1", 0.99),  # random play falls early, and a good policy does not
    ],
)
def test_gamma_follows_the_episodes_length(env, gamma):
    assert chosen(env).algorithm.gamma == gamma


def test_an_env_gets_the_same_by_any_name():
    by_id, by_factory = (
        to_table(chosen(env)) for env in ("Pendulum-v1", lambda: gym.make("Pendulum-v1").unwrapped)
    )
    assert {**by_id, "env": ""} == {**by_factory, "env": ""}


def test_an_env_that_cannot_be_copied_is_not_stepped_and_stays_one():
    class Robot(Chain):
        def __deepcopy__(self, memo):
            raise TypeError

        __reduce_ex__ = __deepcopy__

        def move(self, action):
            raise AssertionError("stepped")

    assert chosen(Robot(FREE, 5)).n_envs == 1


def test_a_vector_env_keeps_its_size():
    config = chosen(partial(gym.make_vec, "CartPole-v1", 300), steps=2_000_000)
    assert (config.n_envs, config.algorithm.rollout_steps) == (300, 24 * 300)


@pytest.mark.parametrize(("game", "wanted"), [(Mixed, "MAPPO"), (Nim, "PPO")])
def test_games(game, wanted):
    run = canter.train("auto", game, steps=32, **QUIET)
    assert type(run.learner.options).__name__ == wanted and run.learner.engine.updates


@pytest.mark.parametrize(
    ("action", "rewards", "wanted"),
    [(np.tanh, True, "IQL"), (np.signbit, True, "CQL"), (np.tanh, False, "BC")],
)
def test_data_is_learned_offline(action, rewards, wanted):
    obs = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
    rest = (obs[:, 1], obs[::-1], obs[:, 0] > 1) if rewards else ()
    data = canter.Dataset.from_arrays(obs, 1 * action(obs[:, 0]), *rest)
    run = canter.train(canter.preset("auto", hidden=[8]), data=data, steps=2, **QUIET)
    assert type(run.learner.options).__name__ == wanted and run.learner.engine.updates == 2


def test_it_says_what_it_chose_and_stores_it_and_flags_override(tmp_path, notices):
    flags = "--steps 20 --hidden 8 --gamma 0.5 --n-envs 2 --eval-episodes 0"
    assert main(["train", "auto", "Pendulum-v1", *flags.split(), "--out", str(tmp_path)]) == 0
    (line,) = (x for x in notices if "auto" in x)
    assert line.startswith("canter: auto chose XQC for continuous actions and 20 steps: ")
    assert "batch_size=128" in line and not re.search(r"gamma| hidden|n_envs|\n", line)
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    wanted = {"name": "xqc", "hidden": [8], "gamma": 0.5, "batch_size": 128}
    assert stored["n_envs"] == 2 and wanted.items() <= stored["algorithm"].items()


def test_a_config_file_can_ask_for_it(tmp_path):
    text = 'env = "CartPole-v1"\nsteps = 9\neval_episodes = 0\n[algorithm]\nname = "Auto"\nlr = 0.1'
    (tmp_path / "a.toml").write_text(text)
    assert main(["train", "--config", str(tmp_path / "a.toml"), "--out", str(tmp_path / "a")]) == 0
    assert tomllib.loads((tmp_path / "a/config.toml").read_text())["algorithm"]["lr"] == 0.1


def test_a_choice_lapses_with_the_one_that_it_went_with():
    assert chosen("CartPole-v1").algorithm.weight_decay
    assert not chosen("CartPole-v1", {"optimizer": "adam"}).algorithm.weight_decay


@pytest.mark.parametrize("steps", [64, 1000])
def test_ppo_learns_within_a_small_budget(steps, notices):
    run = canter.train(canter.preset("auto", epochs=1), bandit(FREE), steps=steps, **QUIET)
    assert run.status == "finished" and "PPO for unbounded actions" in notices[0]


@pytest.mark.parametrize("dueling", [False, True])
def test_q_values_carry_over_to_a_head_of_the_other_kind(dueling):
    given = {"env": bandit(spaces.MultiDiscrete([2, 3])), "steps": 1, **QUIET}
    first = canter.train(canter.DQN(dueling=dueling), **given)
    second = canter.train(canter.preset("auto", dueling=not dueling), init=first, **given)
    assert second.learner.value([1, 2]) == pytest.approx(first.learner.value([1, 2]), abs=1e-6)
    assert (second.learner.options.epsilon, second.learner.options.random_steps) == (0.05, 0)


def test_an_option_steers_it_to_an_algorithm_that_has_it(notices):
    assert name_of(chosen("Pendulum-v1", {"clip": 0.1})) == "PPO"
    assert "since XQC has no clip" in notices[0]
    assert name_of(chosen("Pendulum-v1", {"memory": "gru"})) == "XQC"
    assert name_of(chosen("Pendulum-v1", {"prioritized": True}, steps=10**7)) == "XQC"


@pytest.mark.parametrize(
    ("algorithm", "settings", "reason"),
    [
        (("auto", {"dueling": True}), {}, "auto chose XQC for .* no option dueling"),
        (("auto", {"gama": 0.9}), {}, "Did you mean 'gamma'"),
        (("auto", {"gamma": 2}), {}, "gamma must be at most 1"),
        (("auto", {}), {"gamma": 0.9}, r"preset\('auto', gamma=...\)"),
        (("auto", {}), {"env": None}, "auto needs an env"),
        (("atuo", {}), {}, "Did you mean 'auto'"),
        (("ppo", {}), {"env": Nim, "policies": {"player_0": "auto"}}, "a whole run's algorithm"),
    ],
)
def test_slips_are_named(algorithm, settings, reason):
    with pytest.raises(canter.UsageError, match=reason):
        options = canter.preset(algorithm[0], **algorithm[1])
        canter.train(options, **{"env": "Pendulum-v1", **settings})


def test_a_script_that_is_run_again_goes_on_with_the_first_choice(tmp_path, monkeypatch):
    def script(out, steps=40, callbacks=(), **options):
        given = {"out": tmp_path / out, "if_exists": "resume", "callbacks": callbacks, **QUIET}
        return canter.train(canter.preset("auto", **options), Dial, steps=steps, **given)

    whole = script("whole", **TINY)
    assert script("parts", callbacks=[StopAt(21)], **TINY).status == "stopped"
    monkeypatch.setattr(auto, "MOST_REPLAYED", 10)  # as a later release's table might differ
    assert_same_bits(whole.learner, script("parts", **TINY).learner)
    assert script("parts", 50, **TINY).learner.options == whole.learner.options
    for options in ({**TINY, "gamma": 0.5}, {"hidden": (8,)}):
        with pytest.raises(canter.UsageError, match="holds another experiment"):
            script("parts", 50, **options)


def test_it_takes_the_network_of_init():
    first = canter.train(canter.SAC(hidden=(5,)), "Pendulum-v1", steps=1, **QUIET)
    algorithm = chosen("Pendulum-v1", init=first).algorithm
    assert (algorithm.hidden, algorithm.network) == ((5,), "mlp")
    assert algorithm.critic_network == "unit_norm"


@pytest.mark.slow
def test_it_can_be_swept_and_tuned(tmp_path):
    shared = {"steps": 12, "eval_episodes": 1, "eval_max_steps": 5, "progress": False}
    envs, groups = ["Pendulum-v1", "CartPole-v1"], {"a": "auto", "b": ("auto", {"gamma": 0.5})}
    canter.sweep(groups, envs, seeds=1, out=tmp_path / "s", **shared)
    more = canter.sweep(groups, envs, seeds=2, out=tmp_path / "s", **shared | {"steps": 30})
    stored = [tomllib.loads((x.path / "config.toml").read_text())["algorithm"] for x in more.runs]
    assert [x["name"] for x in stored] == ["xqc", "xqc", "dqn", "dqn"] * 2
    assert [x["gamma"] for x in stored] == [0.99] * 4 + [0.5] * 4
    assert {x["learning_starts"] for x in stored} == {1} and not more.failed
    assert "chosen_by_auto" not in str(canter.report(tmp_path / "s"))
    for trials in (1, 2):
        given = {"trials": trials, "space": {"lr": (1e-4, 1e-3)}, "confirm_seeds": 0, **shared}
        tuned = canter.tune("auto", "CartPole-v1", out=tmp_path / "t", **given)
    assert type(tuned.algorithm) is canter.DQN and len(tuned.study.trials) == 2
