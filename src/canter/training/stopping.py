"""Whether a run is to stop. What one rank wants, all do, from the next time that they vote."""

import torch

from canter.engine.distributed.ranks import Ranks

VOTE_EVERY = 16
"""Vector steps between votes. One costs about as much as a small update."""


def vote(ranks: Ranks, *wishes: int) -> list[int]:
    """The highest of each over all ranks."""
    return ranks.stack(torch.tensor(wishes, dtype=torch.int64)).amax(0).tolist()


class Stopping:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.forget()

    def forget(self) -> None:
        self.is_agreed = False
        self.signal: int | None = None
        self._wish, self._wished_signal = False, 0

    def request(self, signal: int = 0) -> None:
        self._wish, self._wished_signal = True, signal or self._wished_signal
        if self._ranks.size == 1:
            self.is_agreed, self.signal = True, self._wished_signal or None

    def vote(self, is_checkpoint_due: bool = False) -> bool:
        """Returns whether any rank has a checkpoint due."""
        if self._ranks.size == 1:
            return is_checkpoint_due
        stop, signal, due = vote(self._ranks, self._wish, self._wished_signal, is_checkpoint_due)
        self.is_agreed, self.signal = bool(stop), signal or None
        return bool(due)
