"""What only a running learner can tell a diagnosis, measured now and then on data that it holds.

It plays no env and draws from no stream of training's, so it changes nothing about a run.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.buffers.rollout import RolloutBuffer
from canter.buffers.rounds import Rollout
from canter.core.actions import ActionLayout
from canter.core.batches import TEACHER, Batch
from canter.core.errors import first_line, notice
from canter.core.protocols import State
from canter.core.seeds import stream
from canter.datasets.dataset import Dataset
from canter.engine.randomness import lent
from canter.envs.registry import lookup
from canter.evaluation.evaluator import snapshot
from canter.multiagent.learner import MultiAgentLearner, by_learner
from canter.multiagent.shared_states import Shared
from canter.nets.layers import ACTIVATIONS
from canter.policies.policy import Policy
from canter.policies.protocols import Learner
from canter.training.loop import Trainee

ROWS = 256
MAX_NUMBERS = 2**20
"""Of all the observations of one look, which bounds its cost for images."""
MIN_PERIOD = 1000
AT_BOUND = 0.99
MIN_KINDS = 16
"""Fewer different observations leave many units still, in a network that is sound."""
STILL = 1e-4
"""A unit is dead if its output varies by less."""


class Vitals:
    """Looks at each learner after its first update in each ``period`` of steps."""

    def __init__(self, trainees: Sequence[Trainee], log_every: int, eval_every: int) -> None:
        self._trainees = trainees
        self._period = max(MIN_PERIOD, log_every, min(10 * log_every, eval_every or 10 * log_every))
        self._found: dict[str, dict[str, float]] = {each.name: {} for each in trainees}
        self._has_failed = False
        for trainee in trainees:
            trainee.watched_at = self._after(trainee.learner.engine.clock.step)

    def _after(self, step: int) -> int:
        return step - step % self._period + self._period

    def look(self, trainee: Trainee, step: int) -> None:
        trainee.watched_at = self._after(step)
        asked = trainee.learner.engine.diagnostics.on_request
        try:
            with torch.no_grad(), lent(0, torch.device("cpu")):  # a user's layer may draw
                found = {name: measure() for name, measure in asked.items()}
                found |= _of_policy(trainee.learner.policy, _rows(trainee))
        except Exception as error:  # no measurement is worth a run
            if not self._has_failed:
                notice(f"the policy could not be measured ({first_line(error)}). The run goes on.")
            self._has_failed = True
        else:
            self._found[trainee.name] = {k: x for k, x in found.items() if math.isfinite(x)}

    def drain(self) -> dict[str, float]:
        found, self._found = self._found, {name: {} for name in self._found}
        return by_learner(found)

    def state_dict(self) -> State:
        return {"found": [*self._found.values()], "at": [x.watched_at for x in self._trainees]}

    def load_state_dict(self, state: State | None, step: int) -> None:
        """An earlier release's checkpoint has none."""
        for number, trainee in enumerate(self._trainees):
            trainee.watched_at = state["at"][number] if state else self._after(step)
            self._found[trainee.name] = dict(state["found"][number]) if state else {}


def _rows(trainee: Trainee) -> Batch:
    data, rng, policy = trainee.data, stream(0, "vitals"), trainee.learner.policy
    size = sum(math.prod(leaf.shape) for leaf in policy.spec.obs.leaves)
    count = min(ROWS, max(MAX_NUMBERS // max(size, 1), 32))
    if isinstance(data, RolloutBuffer):
        return _of_round(data.rollout(), count, rng)
    if isinstance(data, Dataset):
        rows = data.sample(count, rng, layout=ActionLayout(data.spec.action))
    else:
        rows = data.sample(count, rng, 1.0)
    if not (team := data.spec.game):
        return rows
    # A team learns from joint steps, and its policy is that of its first group.
    scene = team.split(tuple(map(torch.as_tensor, rows.obs)))
    acting = scene.acting[:, : len(team.groups[0].agents)]
    return Batch(obs=tuple(leaf[acting][:count] for leaf in scene.obs[0]))


def _of_round(rollout: Rollout, count: int, rng: np.random.Generator) -> Batch:
    live = rollout.alive.flatten().nonzero()[:, 0]
    rows = live[torch.from_numpy(rng.permutation(len(live))[:count])]
    mask, state = (None if x is None else x[rows] for x in (rollout.mask, rollout.state))
    picked = (leaf[rows] for leaf in rollout.obs)
    obs = tuple(leaf.gather() if isinstance(leaf, Shared) else leaf for leaf in picked)
    return Batch(obs=obs, mask=mask, state=state)


def _of_policy(policy: Policy, rows: Batch) -> dict[str, float]:
    obs = tuple(torch.as_tensor(leaf).cpu() for leaf in rows.obs)
    if not len(obs[0]):
        return {}
    mask, state = (rows.get(name) for name in ("mask", "state"))
    mask, state = (None if x is None else torch.as_tensor(x).cpu() for x in (mask, state))
    if state is None and policy.state_size:
        state = torch.zeros(len(obs[0]), policy.state_size)
    policy = snapshot(policy)  # a user's layer may count its calls
    moving: dict[tuple[nn.Module, int], Tensor] = {}
    for layer in policy.network.modules():
        if type(layer) in ACTIVATIONS.values():
            layer.register_forward_hook(partial(_note_moving, moving))
    action = policy.choose(obs, mask, state)[0]
    found = {}
    if (bounded := torch.from_numpy(policy.layout.scaled)).any():
        squashed = action.tanh() if policy.description.bound == "tanh" else action
        found["policy/saturation"] = (squashed[:, bounded].abs() >= AT_BOUND).float().mean().item()
    if TEACHER in rows:
        found["policy/teacher_spread"] = _spread(rows[TEACHER].cpu(), policy.layout.continuous)
    kinds = torch.cat([leaf.reshape(len(leaf), -1).float() for leaf in obs], 1).sum(1).unique()
    if moving and len(kinds) >= MIN_KINDS:
        found["policy/dead_units"] = max(1 - x.float().mean().item() for x in moving.values())
    return found


def _spread(actions: Tensor, continuous: int) -> float:
    """The loss of a clone of these that ignores the observation: their variance and entropy."""
    variance = actions[:, :continuous].var(0, correction=0).mean().item() if continuous else 0.0
    shares = [x.unique(return_counts=True)[1] / len(x) for x in actions[:, continuous:].T]
    return variance + sum(torch.special.entr(each).sum().item() for each in shares)


def _note_moving(moving: dict[Any, Tensor], layer: nn.Module, _: Any, output: Tensor) -> None:
    """Of an image's layer, a unit is a channel."""
    if output.ndim < 2 or len(output) < 2:
        return
    spread = output.amax(0) - output.amin(0)
    spread = (
        spread.flatten(1).amax(1)
        if output.ndim == 4
        else spread.reshape(-1, spread.shape[-1]).amax(0)
    )
    key = (layer, len(spread))
    moving[key] = (spread >= STILL) | moving.get(key, False)


def task_facts(learner: Learner | MultiAgentLearner, config: Mapping[str, Any]) -> dict[str, Any]:
    """What the rules need to know about the env, for the run's record."""
    if isinstance(learner, MultiAgentLearner):
        return {"game": True}
    spec = learner.policy.spec
    choices = spec.action.choices
    facts: dict[str, Any] = {"continuous_actions": spec.action.size - len(choices)}
    if not spec.mask:
        facts["most_entropy"] = sum(map(math.log, choices))
    changes = (config.get(name) for name in ("env_kwargs", "wrappers", "eval_env"))
    if all(not x or x == "none" for x in changes) and (entry := lookup(config.get("env", ""))):
        goal = entry.reward_threshold
        facts |= {} if goal is None else {"reward_threshold": float(goal)}
    return facts
