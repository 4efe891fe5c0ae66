"""Rounds that run on with nothing between them give what single rounds give."""

import math
import socket

import gymnasium as gym
import pytest
from probes import QUIET, assert_same_bits, small

import canter
from canter.engine.undisturbed import current_stretch
from canter.processes.channel import Channel
from canter.sweeps.reporting import OVER, Reporter
from canter.training import stretches

SETTINGS = {**QUIET, "steps": 300, "n_envs": 2, "compile": False, "eval_episodes": 1}


class Notes:
    """What a callback and a logger see, without hearing of each round."""

    def __init__(self):
        self.seen = []

    def note(self, *seen):
        assert current_stretch() is None
        self.seen.append(seen)

    def on_evaluation(self, context):
        self.note("evaluation", context.step, context.train_score.lengths.tolist())

    def on_checkpoint(self, context):
        self.note("checkpoint", context.step)

    def log(self, step, metrics):
        self.note("log", step, {k: x for k, x in metrics.items() if not k.startswith("time/")})


class EachRound:
    def __init__(self):
        self.steps, self.episodes = [], 0

    def on_round(self, context):
        assert current_stretch() is None
        self.steps.append(context.step)
        self.episodes += len(context.train_score.episodes)


def test_where_stretches_end_changes_nothing(tmp_path, monkeypatch):
    def train(name, seconds, *callbacks):
        monkeypatch.setattr(stretches, "STRETCH_SECONDS", seconds)
        notes = Notes()
        run = canter.train(
            small("dqn", learning_starts=40, update_every=4, normalize_obs=True),
            "CartPole-v1",
            env_kwargs={"max_episode_steps": 5},
            out=tmp_path / name,
            callbacks=[notes, *callbacks],
            loggers=[notes],
            **SETTINGS | {"log_every": 70, "eval_every": 110, "checkpoint_every": 90},
        )
        return run, notes.seen, (run.path / "episodes.csv").read_text()

    each = EachRound()
    single, *expected = train("single", math.inf, each)
    assert (each.steps, each.episodes) == ([*range(4, 301, 4)], 60)
    assert [x[1] for x in expected[0] if x[0] == "checkpoint"] == [92, 180, 272, 300]
    assert ("evaluation", 112, [5, 5]) in expected[0]  # those of that round alone
    for name, seconds in (("long", math.inf), ("short", 0.0)):
        run, *found = train(name, seconds)
        assert found == expected
        assert_same_bits(run.learner, single.learner)


class Watching(gym.Wrapper):
    def __init__(self, env, seen):
        super().__init__(env)
        self.seen = seen

    def step(self, action):
        self.seen.append(current_stretch())
        return self.env.step(action)


@pytest.mark.parametrize("is_users", [False, True])
def test_only_canters_own_updates_run_inside_a_stretch(is_users, monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH_SECONDS", math.inf)
    in_steps, in_updates = [], []
    with canter.make_envs(lambda: Watching(gym.make("CartPole-v1"), in_steps)) as envs:
        options = small("dqn", learning_starts=8, update_every=4, updates_per_step=0.25)
        learner = options.build(envs.spec, steps=40, compile=False)
        if is_users:
            update = learner.update
            learner.update = lambda data: (in_updates.append(current_stretch()), update(data))
        collector = canter.Collector(learner.policy, envs, options.make_buffer(envs.spec))
        canter.OffPolicyTrainer(
            learner, collector, log_every=40, eval_every=0, progress=False
        ).run()
    assert len(in_steps) == 40 and None not in in_steps
    # One ends with the first update, after which the policy's inputs may be scaled.
    assert len(set(in_steps)) == (10 if is_users else 2)
    assert in_updates == [None] * 8 * is_users


def test_a_stop_from_within_a_stretch_ends_it_after_that_round():
    class Stopping(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 22:
                trainer.stop()
            return self.env.step(action)

    with canter.make_envs(lambda: Stopping(gym.make("CartPole-v1"))) as envs:
        options = small("dqn", learning_starts=8, update_every=4)
        learner = options.build(envs.spec, steps=1000, compile=False)
        collector = canter.Collector(learner.policy, envs, options.make_buffer(envs.spec))
        trainer = canter.OffPolicyTrainer(learner, collector, log_every=1000, progress=False)
        run = trainer.run()
    assert (run.status, run.steps) == ("stopped", 24)


def test_a_sweep_hears_of_its_runs_without_ending_their_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH_SECONDS", math.inf)
    in_steps, (ours, theirs) = [], map(Channel, socket.socketpair())
    with ours.socket, theirs.socket:
        ours.send(OVER)
        canter.train(
            small("dqn", learning_starts=10**6, update_every=4),
            lambda: Watching(gym.make("CartPole-v1"), in_steps),
            callbacks=[Reporter(theirs, None)],
            **QUIET | {"steps": 40, "log_every": 20, "compile": False},
        )
        assert [ours.recv(), ours.recv()] == [("step", 0), ("step", 20)]
    assert len(set(in_steps)) == 2
