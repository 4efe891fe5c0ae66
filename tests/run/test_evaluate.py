import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from probes import QUIET, small

import canter
from canter.cli.main import main
from canter.core.errors import UsageError


class Guess(gym.Env):
    """Each episode has a worth of its own, and the action that is shown pays ``pay`` more."""

    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(4)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = int(self.np_random.integers(3))
        return np.float32([self.right]), {}

    def action_masks(self):
        return np.array([True, True, True, False])

    def step(self, action):
        assert action != 3
        reward = 100 * self.np_random.random() + self.pay * (action == self.right)
        return np.float32([0]), reward, True, False, {"miss": float(action != self.right)}


def rule(obs):
    return int(obs[0])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {**QUIET, "steps": 32, "eval_episodes": 24, "compile": False}
    settings |= {"env_kwargs": {"pay": 3.0}, "step_keys": ["miss"], "label": "ppo"}
    return canter.train(small("ppo"), Guess, out=tmp_path_factory.mktemp("runs") / "a", **settings)


def test_a_run_or_its_folder_is_scored_as_it_was(run):
    for given in (run, run.path, str(run.path)):
        score = canter.evaluate(given)
        assert score.returns.tolist() == run.score.returns.tolist()
        assert score.value("miss") == run.score.value("miss") < 1
    assert canter.evaluate(run.path, Guess).mean == run.score.mean
    assert canter.evaluate(run, best=True).mean == run.best_score.mean
    unpaid = canter.evaluate(run.path, env_kwargs={"pay": 0}).mean
    assert run.score.mean - unpaid == pytest.approx(3 * (1 - run.score.value("miss")))


def test_a_folder_runs_no_code_that_it_has_only_named(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "theirs")
    for file in (copy / "config.toml", copy / "run.json"):
        file.write_text(file.read_text().replace(f"{__name__}:Guess", "os:getcwd"))
    for arguments in ([copy], [rule, copy]):
        with pytest.raises(UsageError, match="allow='os'"):
            canter.evaluate(*arguments)


def test_a_rule_is_paired_with_a_run_on_its_episodes(run, tmp_path):
    score = canter.evaluate(rule, run, out=tmp_path / "a", label="rule")
    assert score.seeds == run.score.seeds
    found = canter.report(run, tmp_path)
    (row,) = found.baselines
    assert row["difference"] == pytest.approx(-3 * run.score.value("miss"))
    assert (row["episodes"], row["verdict"], len(found.warnings)) == (24, "worse", 1)
    (row,) = canter.report(run, tmp_path, metric="miss", lower_is_better=True).baselines
    assert (row["difference"], row["verdict"]) == (pytest.approx(run.score.value("miss")), "worse")


def test_a_scripts_own_env_is_one_env_and_other_values_are_pointed_out(tmp_path):
    def make(pay):
        return lambda: Guess(pay)

    settings = {**QUIET, "steps": 32, "eval_episodes": 2, "compile": False}
    canter.train(small("ppo"), make(1), out=tmp_path / "run", **settings)
    for pay in (1, 2):
        canter.evaluate(rule, make(pay), out=tmp_path / "rule")
        found = canter.report(tmp_path)
        assert [row["baseline"] for row in found.baselines] == ["rule"]
        assert any("values that the env reads" in x for x in found.warnings) == (pay == 2)


def test_chance_is_uniform_over_the_legal_actions_and_follows_from_the_seed():
    score = canter.evaluate("random", Guess, 150, transitions=True)
    counts = np.bincount([each["action"][0] for each in score.transitions], minlength=4)
    assert counts[3] == 0 and counts[:3].min() > 30
    again = canter.evaluate("random", Guess, seeds=score.seeds[100:120])
    assert again.returns.tolist() == score.returns[100:120].tolist()
    swings = canter.evaluate("random", "Pendulum-v1", 1, transitions=True).transitions[0]["action"]
    assert -2 <= swings.min() < -1.8 and 1.8 < swings.max() <= 2


@pytest.mark.slow
def test_chance_scores_the_same_in_workers():
    scores = [canter.evaluate("random", "CartPole-v1", 10, workers=n).returns for n in (0, 1)]
    assert scores[0].tolist() == scores[1].tolist()


def test_from_the_shell(run, tmp_path, capsys):
    for player, name in (("random", "a"), (f"{__name__}:rule", "b")):
        line = ["eval", player, str(run.path.parent), "--out", str(tmp_path / name), "--json"]
        assert main(line) == 0
        assert json.loads(capsys.readouterr().out)["seeds"][:24] == run.score.seeds
    assert main(["report", str(tmp_path), "--metric", "miss", "--lower-is-better"]) == 0
    assert "100 paired  better" in capsys.readouterr().out


def test_nothing_is_written_over_a_run_or_another_baseline(run, tmp_path):
    def never(obs):
        raise AssertionError

    before = sorted(run.path.iterdir())
    with pytest.raises(UsageError, match="holds a run"):
        canter.evaluate(never, Guess, out=run.path)
    assert sorted(run.path.iterdir()) == before
    canter.evaluate(rule, Guess, 2, out=tmp_path, label="rule")
    for other in ({"label": "new"}, {"label": "rule", "env_kwargs": {"pay": 2}}):
        with pytest.raises(UsageError, match="holds the baseline 'rule'"):
            canter.evaluate(never, Guess, out=tmp_path, **other)
    score = canter.evaluate(rule, Guess, 3, out=tmp_path, label="rule")
    assert canter.report(tmp_path).table[0]["iqm"] == pytest.approx(score.mean)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([rule], {}, "needs an env"),
        (["random"], {}, "needs an env"),
        ([rule, Guess], {"label": "rule"}, "with a folder as out"),
        ([rule, Guess], {"best": True}, "Leave best out"),
        ([rule, Guess], {"episode": 3}, "Did you mean 'episodes'"),
        (["randm", "CartPole-v1"], {}, "Did you mean 'random'"),
    ],
)
def test_bad_arguments_are_refused(arguments, settings, message):
    with pytest.raises(UsageError, match=message):
        canter.evaluate(*arguments, **settings)
