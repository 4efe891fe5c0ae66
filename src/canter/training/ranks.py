"""What the ranks of a data-parallel run settle between rounds: logs, stops and checkpoints."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from canter.core.batches import Episode
from canter.core.errors import StorageError
from canter.core.protocols import History, State
from canter.core.scores import Score
from canter.engine.distributed.ranks import Ranks
from canter.tracking import Checkpoints, RunFolder
from canter.tracking.checkpoints import Checkpoint

MEET_EVERY = 16
"""Vector steps between votes. One costs about as much as a small update."""


def vote(ranks: Ranks, *wishes: int) -> list[int]:
    """The highest of each over all ranks."""
    return ranks.stack(torch.tensor(wishes, dtype=torch.int64)).amax(0).tolist()


class Pool:
    """Holds a rank's training episodes until the next metric row, where all ranks' are pooled."""

    def __init__(self, ranks: Ranks, n_envs: int) -> None:
        self._ranks, self._first_env = ranks, ranks.rank * n_envs
        self._held: list[dict[str, Any]] = []

    def hold(self, step: int, episodes: Sequence[Episode]) -> None:
        numbered = (dataclasses.replace(each, env=self._first_env + each.env) for each in episodes)
        self._held.append(Score(tuple(numbered), step).to_json())

    def share(self, metrics: Mapping[str, float]) -> tuple[list[Score], dict[str, float]]:
        """Everyone's episodes by step, and the mean of everyone's ``metrics``."""
        everyone, self._held = self._ranks.gather([self._held, metrics]), []
        scores = [Score.from_json(score) for held, _ in everyone for score in held]
        values = {name: [own[name] for _, own in everyone if name in own] for name in metrics}
        means = {name: sum(x) / len(x) if len(set(x)) > 1 else x[0] for name, x in values.items()}
        return sorted(scores, key=lambda score: score.step), means

    def state_dict(self) -> State:
        return {"held": list(self._held)}

    def load_state_dict(self, state: State) -> None:
        self._held = list(state["held"])


class RankCheckpoints(Checkpoints):
    """Each rank saves its own. None begins a save before all have ended the last, so of the two
    newest, one is always whole on every rank."""

    def __init__(self, folder: RunFolder, keep: int, ranks: Ranks) -> None:
        super().__init__(folder.of_rank(ranks.rank), max(keep, 2))
        self._ranks = ranks

    def save(self, step: int, state: State, histories: Mapping[str, History]) -> None:
        super().save(step, state, histories)
        vote(self._ranks, 0)

    def load(self, at_most: int | None = None) -> Checkpoint | None:
        """The newest that every rank has."""
        while True:
            found = super().load(at_most)
            steps = self._ranks.gather(found and found.step)
            if len(set(steps)) == 1:
                return found
            if None not in steps:
                at_most = min(steps)
            elif vote(self._ranks, self.has_saved_twice)[0]:
                raise StorageError(
                    f"rank {steps.index(None)} has no checkpoint at a step that the others have. "
                    "All ranks need the same run folder, with all of checkpoints/ in it."
                )
            else:  # they were stopped during their first save
                return None
