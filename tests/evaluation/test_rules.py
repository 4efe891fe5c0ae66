"""A hand-written controller is scored as its author's own loop would score it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from games import Nim
from signal_envs import Follow

import canter
from canter.cli.main import main


class Integrator:
    def __init__(self):
        self.total = 0.0

    def __call__(self, obs):
        self.total += obs[2]
        return int(obs[2] + 0.05 * obs[3] + self.total > 0)


class PID(Integrator):
    def reset(self):
        self.total = 0.0

    def act(self, obs, gain=1):
        return self(obs)


def by_hand(seeds):
    env, returns = gym.make("CartPole-v1"), []
    for seed in seeds:
        rule, obs, done = PID(), env.reset(seed=seed)[0], False
        returns.append(0.0)
        while not done:
            obs, reward, *ended, _ = env.step(rule(obs))
            returns[-1], done = returns[-1] + reward, any(ended)
    return returns


@pytest.mark.parametrize(
    "rule", [PID(), PID, PID().act, partial(PID().act, gain=2), f"{__name__}:PID"]
)
def test_its_reset_is_called_before_each_episode(rule, caplog):
    score = canter.evaluate(rule, "CartPole-v1", seeds=range(10))
    assert score.returns.tolist() == by_hand(range(10))
    assert not caplog.text


def test_with_no_reset_the_state_leaks_and_a_notice_says_so(caplog):
    score = canter.evaluate(Integrator(), "CartPole-v1", seeds=range(10))
    assert score.returns.tolist() != by_hand(range(10))
    assert caplog.text.count("carries its 'total'") == 1


class Counting:
    """Takes one stone at its first move, and then as many as it may."""

    def __init__(self):
        self.moves, self.resets = 0, 0

    def reset(self):
        self.moves, self.resets = 0, self.resets + 1

    def __call__(self, obs):
        self.moves += 1
        return int(self.moves > 1 and obs["stones"] > 1)


def test_it_is_reset_in_a_recording_and_in_a_game():
    data = canter.record(PID(), "CartPole-v1", episodes=3)
    last = int(data.returns[-1])
    fresh = PID()
    wanted = [fresh(obs) for obs in np.asarray(data.obs[0])[-last:]]
    assert np.asarray(data.action[0])[-last:].tolist() == wanted
    canter.evaluate(rule := Counting(), Nim, 4, opponent="random")
    assert rule.resets == 4


def test_the_env_whose_method_is_the_rule_is_not_reset():
    class Expert(Follow):
        def reset(self, **given):
            assert self is not expert
            return super().reset(**given)

        def best(self, obs):
            return 4 + obs["side"]

    expert = Expert()
    assert canter.evaluate(expert.best, Follow, 2).mean == 4


def test_a_class_that_needs_arguments_and_a_teacher_with_state_are_refused():
    class Tuned(PID):
        def __init__(self, gain):
            self.gain = gain

    with pytest.raises(canter.UsageError, match="Tuned is a class that needs arguments"):
        canter.evaluate(Tuned, "CartPole-v1")
    with pytest.raises(canter.UsageError, match=r"data=canter.record\(teacher, env\)"):
        canter.train(canter.BC(), "CartPole-v1", teacher=PID(), steps=8)


def test_a_rule_that_breaks_the_mask_is_told(caplog):
    canter.evaluate(lambda obs, mask: int(np.argmax(mask)), "Taxi-v4", 2)
    assert not caplog.text
    canter.evaluate(lambda obs: 5, "Taxi-v4", 2)
    assert caplog.text.count("chose 5, which the mask forbids") == 1


@pytest.mark.parametrize("frames", [1, 3])
def test_a_student_is_scored_on_its_sensors_alone(frames):
    def only(key):
        space = gym.spaces.Dict({key: Follow.observation_space[key]})
        return gym.wrappers.TransformObservation(Follow(), lambda obs: {key: obs[key]}, space)

    bc = canter.BC(hidden=(8,), memory="gru", memory_size=4, actor_keys=["side"])
    policy = bc.build(canter.make_envs(Follow, frame_stack=frames).spec).policy
    whole = canter.evaluate(policy, Follow).returns
    assert len(set(whole)) > 1
    assert canter.evaluate(policy, partial(only, "side")).returns.tolist() == whole.tolist()
    with pytest.raises(canter.UsageError, match="observations are"):
        canter.evaluate(policy, partial(only, "cue"))


def test_the_shell_stores_a_baseline_for_each_env_of_a_sweep(tmp_path):
    for paid in (1, 2):
        out, quick = tmp_path / f"runs/{paid}", {"compile": False, "eval_every": 0}
        ppo = canter.PPO(rollout_steps=8, batch_size=8, epochs=1)
        canter.train(ppo, Follow, env_kwargs={"paid": paid}, steps=8, out=out, **quick)
    with pytest.raises(canter.UsageError, match="canter eval RULE"):
        canter.evaluate("random", tmp_path / "runs")
    words = ["eval", "signal_envs:follow", str(tmp_path / "runs"), "--episodes", "10"]
    assert main([*words, "--out", str(tmp_path / "rule")]) == 0
    assert [x["rule"][0] for x in canter.report(tmp_path).scores.values()] == [4, 8]


def test_the_shell_scores_each_seed_again_and_a_report_takes_them_as_a_group(tmp_path):
    ppo = canter.PPO(rollout_steps=8, batch_size=8, epochs=1)
    runs, more = tmp_path / "runs", tmp_path / "more"
    for seed in (3, 4):
        out, quick = runs / f"seed-{seed}", {"compile": False, "eval_every": 0}
        canter.train(ppo, "Taxi-v4", steps=8, seed=seed, out=out, eval_episodes=1, **quick)
    assert main(["eval", str(runs), "--episodes", "3", "--out", str(more / "ppo")]) == 0
    canter.evaluate(lambda obs: 5, runs, 3, out=more / "cheat")
    found = canter.report(more)
    wanted = {x: canter.evaluate(runs / f"seed-{x}", episodes=3).mean for x in (3, 4)}
    assert found.scores["Taxi-v4"]["ppo (3 episodes)"] == wanted
    assert [(x["baseline"], x["seeds"], x["episodes"]) for x in found.baselines] == [
        ("cheat", 2, 3)
    ]
    assert any("from cheat on Taxi-v4: the rule chose 5" in each for each in found.warnings)
