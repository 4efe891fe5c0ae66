import copy
import inspect
import json
import pickle
import re
import shlex

import pytest

import canter
from canter.cli.main import main
from canter.config.config import Config, make_config
from canter.config.reading import read_config
from canter.core.errors import unknown
from canter.core.habits import HABITS, advice, attribute_advice
from canter.core.options import declared

EXAMPLES = [habit for habit in HABITS if habit.owner]
QUICK = {"steps": 8, "n_envs": 1, "eval_episodes": 0, "compile": False, "progress": False}


@pytest.fixture(scope="module")
def run():
    return canter.train(canter.PPO(rollout_steps=8, batch_size=8, epochs=1), "CartPole-v1", **QUICK)


def refusal(call, *arguments, **named):
    with pytest.raises(canter.UsageError) as error:
        call(*arguments, **named)
    return str(error.value)


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("canter.PPO().learn(1000)", "run = canter.train(canter.PPO(), env, steps=100_000)"),
        ("run.learn(1000)", "canter.resume(run, steps=200_000)"),
        ("run.predict(0)", "run.policy.act(obs)"),
        ("run.policy.predict(0)", "run.policy.act(obs)"),
        ("run.policy.act(0, action_masks=[1, 1])", "Pass it as mask="),
        ("run.policy.step(0, episode_start=True)", "state=None at the start"),
        ("run.policy([0.0] * 4)", "policy.act(obs)"),
        ("canter.train('dagger', 'CartPole-v1')", "teacher=run"),
        ("canter.BC(teacher='a')", "canter.train(..., teacher="),
        ("run.save('a')", "run.policy.save("),
        ("canter.SAC.load('a')", "SAC has no load. Use policy = canter.load("),
        ("canter.SAC('MlpPolicy', 'Pendulum-v1', verbose=1)", "canter.train(canter.SAC(), env"),
        ("canter.PPO(policy='MlpPolicy')", "no policy is named"),
        (
            "canter.PPO(clip_range=0.1)",
            "Did you mean 'clip'? In Canter, write canter.PPO(clip=0.2)",
        ),
        ("canter.TD3(learning_rate=0.1)", "canter.TD3(lr=0.0003)"),
        ("canter.PPO(seed=0)", "canter.train(..., seed=1)"),
        ("canter.PPO(tensorboard_log='a')", "canter.train(..., loggers=['tensorboard'])"),
        ("canter.PPO(policy_kwargs={})", "canter.PPO(hidden=[64, 64])"),
        ("canter.A2C(n_steps=5)", "canter.A2C(rollout_steps=2048). It counts the steps of all"),
        ("canter.SAC(n_steps=5)", "canter.SAC(n_step=3)"),
        ("canter.train('ppo', 'CartPole-v1', total_timesteps=5)", "(..., steps=100000)"),
        ("canter.train('ppo', 'CartPole-v1', clip_range=0.1)", "canter.PPO(clip=0.2)"),
        ("canter.train('recurrentppo', 'CartPole-v1')", "canter.PPO(memory='lstm')"),
        ("canter.train('ppo_lstm', 'CartPole-v1')", "--memory lstm"),
        ("canter.train('MaskablePPO', 'CartPole-v1')", "action_masks()"),
        ("canter.preset('auto', ent_coef=0.1)", "entropy_coef=0.01"),
        ("canter.evaluate(run.policy, 'CartPole-v1', n_eval_episodes=2)", "(..., episodes=10)"),
    ],
)
def test_a_habit_is_refused_with_canters_form(run, typed, shown):
    assert shown in refusal(eval, typed, {"canter": canter, "run": run})


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("train ppo CartPole-v1 -n 1000", "write --steps 100000."),
        ("train ppo CartPole-v1 --n-timesteps 1000", "Did you mean '--steps'?"),
        ("train ppo CartPole-v1 -tb logs", "write --loggers tensorboard."),
        ("train ppo CartPole-v1 --verbose 0", "write --no-progress."),
        ("train ppo CartPole-v1 --net-arch 8", "write --hidden 64,64."),
        ("train ppo CartPole-v1 --policy-delay 2", "write --actor-delay 2, with td3."),
        ("train ppo CartPole-v1 --n-trials 2", "write --trials 30, with tune."),
        ("train ppo CartPole-v1 -params lr:1", "a flag of its own"),
        ("eval runs/a --load-best", "Did you mean '--best'?"),
        ("eval runs/a --stochastic", "write --no-deterministic."),
        ("eval runs/a --seed 1", "Did you mean '--seeds'?"),
    ],
)
def test_a_flag_of_the_zoo_is_answered_with_a_flag(capsys, line, shown):
    assert main(line.split()) == 2 and shown in capsys.readouterr().err


def test_a_key_in_a_config_file_is_answered_in_toml(tmp_path):
    (tmp_path / "a.toml").write_text('[algorithm]\nname = "ppo"\nnet_arch = [8]\n')
    said = refusal(lambda: read_config(tmp_path / "a.toml").config({}, {}))
    assert "line 3" in said and "write hidden = [64, 64] under [algorithm]." in said


def test_the_users_own_names_are_not_taken_for_habits():
    assert "Canter" not in str(unknown("column", "total_timesteps", ["steps", "lr"]))
    assert "Canter" not in str(unknown("option for arrays:", "seed", ["obs", "action"]))


def test_no_habit_is_an_alias_and_copies_still_work(run):
    algorithm = canter.PPO(clip=0.1)
    for thing in (algorithm, canter.PPO, run, run.policy):
        assert not any(hasattr(thing, name) for name in ("predict", "learn", "load"))
        with pytest.raises(AttributeError, match="has no attribute 'other'"):
            _ = thing.other
    assert pickle.loads(pickle.dumps(algorithm)) == copy.deepcopy(algorithm) == algorithm
    obs = [0.1, 0.2, 0.0, -1.0]
    for twin in (copy.copy(run).policy, pickle.loads(pickle.dumps(copy.deepcopy(run.policy)))):
        assert twin.act(obs) == run.policy.act(obs)


def test_every_form_that_is_shown_is_accepted(monkeypatch, tmp_path):
    made = []
    monkeypatch.setattr("canter.run.train.start", lambda config, *_, **__: made.append(config))
    monkeypatch.setattr("canter.cli.training._finish", lambda train: train() or 0)
    for habit in EXAMPLES:
        if habit.owner in ("tune", "evaluate") or habit.ours == "out":
            takers = {"evaluate": canter.Evaluator}.get(habit.owner, getattr(canter, habit.owner))
            assert habit.ours in inspect.signature(takers).parameters
            continue
        given = {habit.ours: habit.example}
        name = "ppo" if habit.owner == "train" else habit.owner.lower()
        assert main(["train", name, "Pendulum-v1", *shlex.split(habit.form("flag"))]) == 0
        if habit.owner == "train":
            wanted, got = make_config(name, "Pendulum-v1", given), made[-1]
        else:
            wanted, got = eval(habit.form("python")), made[-1].algorithm
        assert getattr(got, habit.ours) == getattr(wanted, habit.ours), habit


def test_what_a_remark_calls_for_exists():
    for habit in HABITS:
        for name in re.findall(r"canter\.(\w+)", habit.remark):
            assert name in canter.__all__, habit


@pytest.mark.extras
def test_every_argument_and_method_of_sb3_is_ours_or_is_answered(run):
    import sb3_contrib
    import stable_baselines3
    from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

    found = [getattr(x, name) for x in (stable_baselines3, sb3_contrib) for name in x.__all__]
    algorithms = [kind for kind in found if hasattr(kind, "learn")]
    assert len(algorithms) == 13
    unanswered = {}
    for theirs in algorithms:
        ours = getattr(canter, theirs.__name__, None) or canter.PPO
        if ours.__name__ != theirs.__name__:
            assert advice("algorithm", theirs.__name__, ["ppo"])
        takers = (theirs, theirs.learn, *theirs.policy_aliases.values())
        names = {name for taker in takers for name in inspect.signature(taker).parameters}
        for name in (names | theirs.policy_aliases.keys()) - {"self", *declared(ours)}:
            advised = advice(f"{ours.__name__} option", name, declared(ours))
            if not (advised and refusal(ours, **{name: 1}).endswith(advised[1])):
                unanswered[name] = theirs.__name__
        for name in inspect.signature(theirs.learn).parameters.keys() - {"self"}:
            assert name in declared(Config) or advice("argument", name, declared(Config)), name
        assert "from_sb3" in refusal(canter.train, theirs, "CartPole-v1")
    assert not unanswered, json.dumps(unanswered)
    for name in {*dir(stable_baselines3.PPO), *dir(stable_baselines3.SAC)} - {"policy_aliases"}:
        if not name.startswith("_"):
            assert attribute_advice(name) in refusal(getattr, canter.PPO(), name)

    class Theirs(BaseCallback):
        def _on_step(self):
            return True

    evaluating = EvalCallback(stable_baselines3.common.env_util.make_vec_env("CartPole-v1"))
    for callback, shown in ((Theirs(), "on_round"), (evaluating, "eval_every")):
        assert shown in refusal(canter.train, "ppo", "CartPole-v1", callbacks=[callback], **QUICK)
