"""What a run notices, or refuses, when the user's code or callbacks differ on resume."""

import json
import signal

import pytest
from probes import QUIET, StopAt, assert_same_bits, small, until_signalled

import canter
from canter import Linear, UsageError

CELL = """
import gymnasium as gym, numpy as np

def prize():
    return {prize}

class Coin(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}

    def step(self, action):  {comment}
        return np.zeros(1, np.float32), prize() * action, True, False, {{}}
"""


def coin(prize=1.0, comment=""):
    scope = {"__name__": "__main__"}
    exec(CELL.format(prize=prize, comment=comment), scope)
    return scope["Coin"]


def train(env="CartPole-v1", algorithm=None, **settings):
    settings = {**QUIET, "steps": 128, "compile": False, **settings}
    return canter.train(algorithm or small("ppo", rollout_steps=32), env, **settings)


def record(folder):
    return json.loads((folder / "run.json").read_text())


class Tally:
    """Makes the task depend on every training episode so far."""

    def __init__(self):
        self.lengths = []

    def on_round(self, context):
        self.lengths += context.train_score.lengths.tolist()
        context.envs.set_attr("force_mag", 10.0 + len(self.lengths))

    def state_dict(self):
        return {"lengths": self.lengths}

    def load_state_dict(self, state):
        self.lengths = state["lengths"]


def test_an_edited_env_is_noticed_and_a_new_comment_is_not(tmp_path, notices):
    train(coin(), out=tmp_path, callbacks=[StopAt(32)])
    canter.resume(tmp_path, env=coin(comment="# heads wins"), callbacks=[StopAt(64)])
    assert record(tmp_path)["inexact"] == []
    canter.resume(tmp_path, env=coin(prize=0.01))
    assert record(tmp_path)["inexact"] == ["the code of its env has changed"]
    assert "the code of its env has changed" in notices[-1]


def test_a_finished_run_keeps_its_scores_when_its_env_is_edited(tmp_path):
    settings = {"out": tmp_path, "if_exists": "resume", "eval_episodes": 1}
    train(coin(), **settings)
    scores = (tmp_path / "scores.csv").read_bytes()
    assert train(coin(), **settings).status == "finished"
    with pytest.raises(UsageError, match="another experiment: the code of its env has changed"):
        train(coin(prize=0.01), **settings)
    assert (tmp_path / "scores.csv").read_bytes() == scores


def test_a_report_warns_of_seeds_with_other_code_or_stretched_schedules(tmp_path):
    annealed = small("ppo", rollout_steps=32, lr=Linear(1e-3, 0))
    settings = {"label": "base", "eval_episodes": 1, "algorithm": annealed}
    train(coin(), out=tmp_path / "a", **settings)
    train(coin(), out=tmp_path / "b", seed=1, **settings)
    assert "mixes" not in repr(canter.report(tmp_path))
    canter.resume(train(coin(2.0), out=tmp_path / "c", seed=2, steps=64, **settings), steps=128)
    warnings = " ".join(canter.report(tmp_path).warnings)
    assert "code differs in its env" in warnings and "schedules stretched at step" in warnings


def test_a_callback_with_state_is_not_dropped_unasked(tmp_path, notices):
    train(out=tmp_path, callbacks=[Tally(), StopAt(64)])
    with pytest.raises(UsageError, match="callback Tally, whose state would be lost"):
        canter.resume(tmp_path)
    canter.resume(tmp_path, callbacks=[])
    assert record(tmp_path)["inexact"] == ["it is without its callback Tally"]


def test_a_callback_with_half_of_its_state_methods_is_refused():
    forgetful = type("Forgetful", (), {"on_round": print, "state_dict": dict})
    with pytest.raises(UsageError, match="needs both state_dict"):
        train(callbacks=[forgetful()])


def test_a_callback_sees_each_training_episode_once_though_a_round_is_cut(tmp_path, notices):
    def interrupting(env):
        step = env.step

        def counted(action):
            taken.append(action)
            if len(taken) == when:
                signal.raise_signal(signal.SIGTERM)
            return step(action)

        env.step = counted
        return env

    settings = {"algorithm": small("ppo", rollout_steps=128), "steps": 384, "n_envs": 1}
    settings |= {"wrappers": [interrupting], "workers": 0}
    taken, when, whole, parts = [], None, Tally(), Tally()
    unbroken = train(callbacks=[whole], out=tmp_path / "whole", **settings)
    rows = (tmp_path / "whole/episodes.csv").read_text().splitlines()[1:]
    assert whole.lengths == [int(row.split(",")[3]) for row in rows]

    taken, when = [], 250
    part = until_signalled(train, callbacks=[Tally()], out=tmp_path / "parts", **settings)
    assert part.steps == 250
    assert notices[-1].endswith("parts', wrappers=..., callbacks=...)")
    resumed = canter.resume(tmp_path / "parts", wrappers=[interrupting], callbacks=[parts])
    assert parts.lengths == whole.lengths
    assert_same_bits(unbroken.learner, resumed.learner)


@pytest.mark.slow
def test_a_sweep_refuses_finished_runs_that_have_other_code(tmp_path):
    settings = {"out": tmp_path, "seeds": 1, "steps": 8, "eval_episodes": 0, "progress": False}
    for env in (coin(), coin()):
        assert not canter.sweep(small("ppo"), env, **settings).failed
    with pytest.raises(UsageError, match="the code of its env has changed"):
        canter.sweep(small("ppo"), coin(prize=2.0), **settings)


def test_callbacks_are_restored_in_the_order_given(tmp_path):
    restored = []

    class Noted:
        def __init__(self, number):
            self.number = number

        def on_round(self, context):
            pass

        def state_dict(self):
            return {"number": self.number}

        def load_state_dict(self, state):
            restored.append(state["number"])

    callbacks = [Noted(number) for number in range(12)]
    canter.train(small("ppo"), "CartPole-v1", steps=64, out=tmp_path, callbacks=callbacks, **QUIET)
    canter.resume(tmp_path, steps=128, callbacks=callbacks)
    assert restored == list(range(12))
