"""The place between collecting and learning, where a learner changes rewards and adds columns."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from canter.buffers.replay import ReplayBuffer
from canter.buffers.rounds import Rollout
from canter.core.batches import Batch, each_array
from canter.core.errors import UsageError
from canter.core.protocols import SIGNALS
from canter.engine import Engine

Relabel = Callable[[Batch], Mapping[str, Tensor]]


@runtime_checkable
class Relabels(Protocol):
    def relabel(self, steps: Batch) -> Mapping[str, Tensor]:
        """Columns [B] for new steps. ``reward`` replaces theirs, and the others are extras."""


class Signals(Protocol):
    """What a run gives its learner to learn from, beside the env's reward."""

    def take_round(self, rollout: Rollout) -> Rollout: ...

    def take_replay(self, replay: ReplayBuffer, relabel: Relabel | None = None) -> None:
        """Before each draw. It labels the new steps, with the learner's ``relabel`` too."""


def signals_of(learner: Any) -> Signals | None:
    return learner._modules.get(SIGNALS)


def new_columns(relabel: Relabel, engine: Engine, n_envs: int, steps: Batch) -> dict[str, Tensor]:
    """What ``relabel`` gives for those ``steps`` that are alive, and 0 in the other rows."""
    alive = steps.pop("alive")
    rows = alive.nonzero().squeeze(1)
    if not len(rows):
        return {}

    live = each_array(lambda column: column[rows].to(engine.device), steps)
    with engine.inference():
        given = relabel(Batch(live, env=rows.to(engine.device) % n_envs))
    if not isinstance(given, Mapping):
        raise UsageError(
            f"relabel returned a {type(given).__name__}. Return columns by name, as in "
            "{'reward': steps.reward + bonus}."
        )
    columns = {}
    for name, column in given.items():
        values = torch.as_tensor(column).detach().float()
        if values.shape != rows.shape or not values.isfinite().all():
            found = "NaN or infinity" if values.shape == rows.shape else f"shape {[*values.shape]}"
            raise UsageError(
                f"relabel gave {name!r} with {found}, for {len(rows)} steps. Give one finite "
                "number for each step."
            )
        columns[name] = torch.zeros_like(steps.reward).index_copy(0, rows, values.to(rows.device))
        engine.log({f"relabel/{name}": values.mean().to(engine.device)})
    return columns
