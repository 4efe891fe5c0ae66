"""Memory grows in step with the number of agents."""

import numpy as np
import pytest
import torch
from games import Crowd, Mixed, Nim
from probes import QUIET
from torch.utils._python_dispatch import TorchDispatchMode

import canter
from canter.multiagent.shared_states import Shared

ALGORITHMS = {
    "mappo": canter.MAPPO(hidden=(8,), rollout_steps=8, epochs=1, batch_size=64),
    "qmix": canter.QMIX(hidden=(8,), learning_starts=4, batch_size=8, buffer_size=64),
}


class Largest(TorchDispatchMode):
    """The bytes behind the largest tensor that any operation reads or returns."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in (*args, result):
            if isinstance(x, torch.Tensor):
                self.nbytes = max(self.nbytes, x.untyped_storage().nbytes())
        return result


def stored_bytes(tree):
    if isinstance(tree, dict | list | tuple):
        return sum(map(stored_bytes, tree.values() if isinstance(tree, dict) else tree))
    return getattr(tree, "nbytes", 0)


@pytest.mark.parametrize("name", ["mappo", pytest.param("qmix", marks=pytest.mark.slow)])
def test_four_times_the_agents_take_about_four_times_the_bytes(name):
    sizes = []
    for count in (50, 200):
        settings = {**QUIET, "steps": 8, "n_envs": 2, "compile": False}
        with Largest() as largest:
            run = canter.train(ALGORITHMS[name], Crowd, env_kwargs={"count": count}, **settings)
        assert run.learner.engine.updates
        sizes.append([largest.nbytes, stored_bytes(run._continuation.state)])
    assert max(np.divide(sizes[1], sizes[0])) < 5


@pytest.mark.parametrize("env", [Mixed, Nim])
def test_each_move_is_learned_with_the_state_that_it_was_made_in(env, monkeypatch):
    """With no ``state()``, that holds the agent's own observation, in the agent's own place."""
    monkeypatch.setattr(Shared, "chunk", 5)
    losses, seen = canter.algorithms.ppo.PPOLearner.losses, []

    def spy(learner, batch):
        seen.append((learner, [leaf.clone() for leaf in batch["obs"]]))
        return losses(learner, batch)

    monkeypatch.setattr(canter.algorithms.ppo.PPOLearner, "losses", spy)
    algorithm = canter.MAPPO(hidden=(4,), rollout_steps=12, epochs=1, batch_size=8)
    run = canter.train(algorithm, env, steps=60, n_envs=4, **{**QUIET, "compile": False})
    first = run.learner[run.policy.agents[0]]
    for obs in (obs for learner, obs in seen if learner is first):
        own = len(run.policy.roles[0].spec.obs.leaves)
        rows = torch.arange(len(obs[-1]))
        for leaf, state in zip(obs[:own], obs[own : 2 * own], strict=True):
            assert torch.equal(
                state.view(len(rows), 2, -1)[rows, obs[-1]], leaf.view(len(rows), -1)
            )
