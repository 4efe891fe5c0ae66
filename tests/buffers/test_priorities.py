import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import QUIET, Bandit, action_space, small

import canter
from canter.buffers.priorities import Priorities, SumTree
from canter.config.registry import ALGORITHMS, algorithm_class
from canter.core.batches import Decision, Transition
from canter.core.specs import EnvSpec, Space

SPEC = EnvSpec(Space("box", (1,)), Space("box", (1,), low=-1, high=1))


def add(replay, count, alive=None, jumps=False):
    for _ in range(count):
        obs, no = (np.float32([[replay.added]]),), np.zeros(1, bool)
        replay.add(Transition(obs, (), np.zeros(1), obs, no, no, alive=alive), Decision(obs[0]))
        if jumps:
            replay.cut()


@settings(max_examples=25)
@given(st.sampled_from([1, 7, 1024, 1025, 40_000]), st.integers(0, 99))
def test_the_tree_finds_what_a_running_sum_finds(size, seed):
    rng, tree, plain = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for count in (size, 30):
        index = rng.permutation(size)[:count]
        plain[index] = rng.integers(0, 3, len(index))
        plain[index[0]] = 1
        tree.set(index, plain[index])
    shares = np.append(rng.random(200), [0, np.nextafter(1, 0)])
    expected = plain.cumsum().searchsorted(
        np.minimum(shares * plain.sum(), plain.sum() - 0.5), "right"
    )
    assert tree.find(shares).tolist() == expected.tolist()


def test_frequencies_and_weights_follow_the_paper_and_new_rows_get_the_most():
    replay, priorities, rng = (
        canter.ReplayBuffer(SPEC, 5),
        Priorities(0.5),
        np.random.default_rng(0),
    )
    add(replay, 5)
    priorities.draw(replay, 1, rng, 0)
    priorities.update(np.arange(5), np.float32([0.3, 1, 4, 9, 16]))
    add(replay, 1)  # in the first one's slot
    saved, priorities = priorities.state_dict(), Priorities(0.5)
    priorities.load_state_dict(saved)
    positions, weights = priorities.draw(replay, 14_000, rng, 0.7)
    chance = np.array([0, 1, 2, 3, 4, 4]) / 14
    assert np.bincount(positions) / 14_000 == pytest.approx(chance, abs=1e-3)
    naive = (5 * chance[positions]) ** -0.7
    assert weights == pytest.approx(naive / naive.max(), rel=1e-4)


def test_idle_and_forgotten_rows_are_never_drawn():
    replay, priorities = canter.ReplayBuffer(SPEC, 20, compact=True), Priorities(0.6)
    for step in range(60):
        add(replay, 1, np.array([step % 3 != 1]), jumps=step > 25)
        drawn = set(priorities.draw(replay, 400, np.random.default_rng(0), 1)[0].tolist())
        assert drawn == {row for row in range(*replay.span) if row % 3 != 1}
    assert replay.span[0] > 60 - 20  # it ran out of frames before it ran out of rows


@pytest.mark.parametrize(
    "name", [name for name in ALGORITHMS if algorithm_class(name).family == "off_policy"]
)
def test_every_algorithm_replays_the_surprising_step_most_and_weighs_it_least(name):
    rewards = iter([0] * 20 + [9] + [0] * 200)
    env = Bandit(action_space(name), lambda *_: next(rewards), spaces.Box(-1, 1, (1,)))
    options = {"priority_exponent": 1, "importance_exponent": 1, "normalize_reward": False}
    seen, algorithm = [], small(name, prioritized=True, lr=1e-2, **options)

    class Watch:
        def on_start(self, context):
            weigh = context.learner.replay._weigh
            context.learner.replay._weigh = lambda *x: seen.append(weigh(*x)) or seen[-1]

    canter.train(algorithm, lambda: env, steps=110, compile=False, callbacks=[Watch()], **QUIET)
    surprising = torch.cat([batch.reward == 9 for batch in seen[-10:]])
    weight = torch.cat([batch.importance for batch in seen[-10:]])
    assert surprising.float().mean() > 3 / 110
    assert weight[surprising].mean() < weight[~surprising].mean() / 2 and weight.max() == 1
