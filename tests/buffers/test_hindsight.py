import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import QUIET, StopAt, assert_same_bits, small

import canter
from canter.buffers.gathering import gathered
from canter.buffers.hindsight.goal_swapping import Hindsight


class Counting(gym.Env):
    """Counts up from a random start for 1 to 6 steps. Its own goal is never reached."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1e7, (2,)) for key in ("achieved_goal", "desired_goal", "last")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 10 * int(self.np_random.integers(10**5))
        self.last = self.count + int(self.np_random.integers(1, 7))
        return self.obs(), {}

    def obs(self):
        values = {"achieved_goal": self.count, "desired_goal": -1, "last": self.last}
        return {key: np.float32([x, x]) for key, x in values.items()}

    def step(self, action):
        self.count += 1
        return self.obs(), -1.0, False, self.count == self.last, {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(-1)


class Ending(Counting):
    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)  # wrong for a batch, as some are


def filled(env, n_envs=1, steps=40, size=1000, frame_stack=1, **options):
    algorithm = canter.DQN(hindsight=True, buffer_size=size, **options)
    with canter.make_envs(env, n_envs, workers=0, frame_stack=frame_stack) as envs:
        replay = algorithm.make_buffer(envs.spec, env=env)
        collector = canter.Collector(algorithm.build(envs.spec).policy, envs, replay)
        hindsight, rng = Hindsight(replay), np.random.default_rng(0)
        for _ in range(3):  # so that it follows the buffer in several goes
            collector.collect(steps, random=True)
            hindsight.draw(replay.uniform(8, rng), rng, 1, 0.5, 1)
    return replay, hindsight, rng


@settings(max_examples=20)
@given(
    st.sampled_from([Counting, Ending]),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([20, 500]),
    st.booleans(),
)
def test_relabelled_steps_match_a_replay_of_the_episode(env, n_envs, n_step, size, compact):
    replay, hindsight, rng = filled(env, n_envs, size=size, compact_replay=compact)
    batch = gathered(hindsight.draw(replay.uniform(200, rng), rng, 0.75, 0.5, n_step))
    stored = replay.sample(4000, rng, 0.5).next_obs[0][:, 0].tolist()
    assert float((batch.obs[1][:, 0] >= 0).float().mean()) == pytest.approx(0.75, abs=0.1)
    for row in range(200):
        count, goal, last = (float(leaf[row, 0]) for leaf in batch.obs)
        assert goal == -1 or count < goal <= last
        total, discount = 0.0, 1.0
        for _ in range(n_step):
            if count == last or count + 1 not in stored:
                break
            count += 1
            total, discount = total - discount * (count != goal), discount / 2
            if count == goal and env is Ending:
                discount = 0.0
                break
        assert [float(leaf[row, 0]) for leaf in batch.next_obs] == [count, goal, last]
        assert (float(batch.reward[row]), float(batch.discount[row])) == (total, discount)


def test_each_later_step_of_the_episode_is_as_likely_a_goal():
    replay, hindsight, rng = filled(Counting, 2, 300)
    batch = gathered(hindsight.draw(replay.uniform(20_000, rng), rng, 1, 0.5, 1))
    count, goal, last = (leaf[:, 0].long() for leaf in batch.obs)
    ahead = (goal - count)[last - count == 4]
    assert (ahead.bincount() / len(ahead)).tolist() == pytest.approx([0] + [0.25] * 4, abs=0.04)


class Walk(gym.Env):
    """Steps right 4 times, toward a goal that may be too far. One step in 10 is a bump."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(0, 99, (1,)) for key in ("achieved_goal", "bumped", "desired_goal")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.stayed = 0, int(self.np_random.integers(1, 9)), 0
        return self.obs(False), {}

    def obs(self, bumped):
        values = {"achieved_goal": self.place, "bumped": bumped, "desired_goal": self.goal}
        return {key: np.float32([x]) for key, x in values.items()}

    def step(self, action):
        self.place += 1
        info = {"bump": self.np_random.random() < 0.1}
        obs = self.obs(info["bump"])
        arguments = obs["achieved_goal"], obs["desired_goal"], info
        return obs, float(self.pays(*arguments)), bool(self.ends(*arguments)), self.place == 4, info

    def pays(self, achieved, desired, info):
        return self.compute_reward(achieved, desired, info)

    def ends(self, achieved, desired, info):
        return False

    def compute_reward(self, achieved, desired, info):
        return -1.0 * missed(achieved, desired)


def missed(achieved, desired):
    return (achieved != desired).any(-1)


def walk(**methods):
    return type("Walk", (Walk,), {key: staticmethod(x) for key, x in methods.items()})


def bumping(achieved, desired, info):
    return -1.0 * missed(achieved, desired) - 5 * info.get("bump", 0)


def arriving(achieved, desired, info):
    return not missed(achieved, desired)


def arriving_or_bumping(achieved, desired, info):
    return arriving(achieved, desired, info) or info.get("bump", False)


RIGHT = {
    "a penalty in info": {"compute_reward": bumping},
    "a penalty if there is an info": {
        "compute_reward": lambda a, d, info: -1.0 * missed(a, d) - (info["bump"] if info else 0)
    },
    "an end on success": {"ends": arriving},
    "an end on success, and a penalty": {"ends": arriving, "compute_reward": bumping},
    "an end on success or a bump": {"ends": arriving_or_bumping},
    "an end near the goal, with dense rewards": {
        "ends": lambda a, d, info: abs(a - d)[0] <= 1,
        "compute_reward": lambda a, d, info: -abs(a - d).sum(-1),
    },
    "a bump that compute_terminated omits": {
        "ends": arriving_or_bumping,
        "compute_terminated": arriving,
    },
    "a bump that compute_terminated reads": {
        "ends": arriving_or_bumping,
        "compute_terminated": arriving_or_bumping,
    },
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_relabelled_step_pays_and_ends_as_the_env_would(case):
    env = walk(**RIGHT[case])
    replay, hindsight, rng = filled(env, steps=130)
    batch = gathered(hindsight.draw(replay.uniform(300, rng), rng, 1, 0.5, 1))
    steps = zip(
        *(leaf.numpy() for leaf in batch.next_obs), batch.reward, batch.discount, strict=True
    )
    own = replay.sample(4000, rng, 0.5).next_obs
    assert batch.next_obs[1].any() and (own[0] == own[2]).any()
    for achieved, bumped, desired, reward, discount in steps:
        arguments = achieved, desired, {"bump": bool(bumped[0])}
        assert reward == env().pays(*arguments)
        assert discount == 0.5 * (not env().ends(*arguments))


class Staying(Walk):
    """Stops at its goal, and terminates on the second step there."""

    def step(self, action):
        self.stayed = self.place == self.goal
        self.place -= self.stayed
        return super().step(action)

    def ends(self, achieved, desired, info):
        return self.stayed


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (walk(compute_reward=lambda a, d, i: (a == d)[0] * (1 - i.get("bump", 0))), "only add"),
        (walk(compute_reward=lambda a, d, i: -9 if i.get("bump") else (a == d)[0]), "only add"),
        (walk(pays=bumping), "paid -[56] .* move any shaping, scaling or penalty"),
        (walk(pays=lambda a, d, i: 9 if a == d else -1), "paid 9"),
        (
            walk(pays=lambda a, d, i: bumping(a, d, i) + 20 * (a == d)[0], compute_reward=bumping),
            "depends on the goal",
        ),
        (
            lambda: gym.wrappers.TransformReward(walk(compute_reward=bumping)(), lambda x: 2 * x),
            "must agree",
        ),
        (walk(compute_terminated=arriving), "true for a step that did not terminate"),
        (walk(ends=lambda a, d, i: abs(a - d)[0] > 5), "give it compute_terminated"),
        (Staying, "give it compute_terminated"),
    ],
)
def test_an_outcome_that_cannot_be_had_for_another_goal_is_refused(env, message):
    with pytest.raises(canter.UsageError, match=message):
        filled(env, steps=130)


@pytest.mark.slow
def test_values_count_a_rare_penalty_from_info():
    """The last step to a goal 4 away pays only the bump, which costs 0.5 on average."""
    env = walk(compute_reward=bumping, ends=arriving)
    options = {"hindsight": True, "hindsight_share": 1.0, "lr": canter.Linear(1e-2, 0)}
    run = canter.train(small("dqn", batch_size=128, **options), env, steps=3000, **QUIET)
    obs = {"achieved_goal": [3.0], "bumped": [0.0], "desired_goal": [4.0]}
    assert run.learner.value(obs) == pytest.approx(-0.5, abs=0.2)


class Bits(gym.Env):
    action_space = spaces.Discrete(10)
    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1, (10,)) for key in ("achieved_goal", "desired_goal")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.t = self.np_random.choice(np.float32([-1, 1]), (2, 10)), 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] *= -1
        self.t, obs = self.t + 1, {"achieved_goal": self.bits, "desired_goal": self.goal}
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return obs, reward, not reward, self.t == 10, {"is_success": not reward}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(-1)


@pytest.mark.slow
@pytest.mark.parametrize(("hindsight", "low", "high"), [(True, 0.9, 1), (False, 0, 0.2)])
def test_bit_flipping_takes_hindsight(hindsight, low, high):
    options = {"hidden": (128,), "batch_size": 128, "updates_per_step": 0.125, "tau": 0.03}
    algorithm = small("dqn", hindsight=hindsight, **options)
    run = canter.train(algorithm, Bits, **{**QUIET, "eval_episodes": 32}, steps=20_000, n_envs=8)
    assert low <= run.score.value("is_success") <= high


def test_a_run_with_hindsight_and_priorities_resumes_exactly(tmp_path):
    algorithm = small("qrdqn", hindsight=True, prioritized=True, n_step=2, buffer_size=90)
    settings = {**QUIET, "steps": 220, "n_envs": 2, "compile": "traced"}
    whole = canter.train(algorithm, Ending, **settings)
    part = canter.train(algorithm, Ending, out=tmp_path, callbacks=[StopAt(130)], **settings)
    assert whole.learner.engine.backend == "traced"
    assert_same_bits(whole.learner, canter.resume(part, callbacks=[]).learner)


class Rewardless(Counting):
    compute_reward = None


class NeedsInfo(Counting):
    def compute_reward(self, achieved, desired, info):
        return info["distance"]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "Dict observation with 'achieved_goal'"),
        (Rewardless, {}, "needs an env with compute_reward"),
        (NeedsInfo, {}, r"depends on info\['distance'\]"),
        (lambda: gym.wrappers.TransformReward(Counting(), abs), {}, "paid 1 .* gives -1"),
        (Counting, {"memory": "gru"}, "frame_stack in place of memory"),
    ],
)
def test_what_hindsight_cannot_relabel_is_refused(env, options, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(small("dqn", hindsight=True, **options), env, steps=70, **QUIET)


def test_a_reward_that_changes_midway_is_refused():
    options = small("dqn", hindsight=True, updates_per_step=0.01)

    class Curriculum:
        def on_round(self, context):
            if context.step == 300:
                context.envs.set_attr("func", lambda reward: 10 * reward)

    wrappers = [lambda env: gym.wrappers.TransformReward(env, float)]
    with pytest.raises(canter.UsageError, match="paid -10 .* do not change it"):
        canter.train(
            options, Counting, wrappers=wrappers, steps=1200, callbacks=[Curriculum()], **QUIET
        )


@pytest.mark.parametrize("compact", [False, True])
def test_stacked_frames_get_the_goals_and_rewards_that_single_ones_do(compact):
    batches = []
    for frames in (1, 3):
        replay, hindsight, rng = filled(Counting, 2, frame_stack=frames, compact_replay=compact)
        batches.append(gathered(hindsight.draw(replay.uniform(100, rng), rng, 0.75, 0.5, 2)))
    single, stacked = batches
    assert stacked.reward.tolist() == single.reward.tolist() and 0 in single.reward
    for name in ("obs", "next_obs"):
        assert (stacked[name][0][:, -1] == single[name][0]).all()
        assert (stacked[name][1] == single[name][1][:, None]).all()  # the goal, in every frame


def test_a_vector_env_lends_the_reward_of_its_envs():
    options = small("dqn", hindsight=True)
    run = canter.train(options, lambda: gym.vector.SyncVectorEnv([Counting] * 2), steps=70, **QUIET)
    assert run.learner.engine.updates == 6
