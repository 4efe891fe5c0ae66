"""From the steps of any number of streams to the one column of a buffer.

Returns and sequences run down a column. So each stream's steps wait, and go in as a piece. The
column is cut between pieces, and wherever a step is missing, as at a time limit.
"""

import math
from collections import OrderedDict, deque
from operator import attrgetter

import numpy as np

from canter.core.batches import Decision, Episode, Transition
from canter.core.protocols import State
from canter.policies.protocols import Buffer
from canter.training.live.steps import RowLayout, Step

LONGEST_PIECE = 512
MOST_WAITING = 4096
_ENDED = (Episode(0, 0.0, 0),)


class Sequencer:
    """``rollout`` is the number of steps that fill an on-policy buffer, and 0 for a replay.

    It is ``patient`` where a learner takes a cut for an episode's start, as a memory does.
    """

    def __init__(
        self,
        buffer: Buffer,
        layout: RowLayout,
        rollout: int,
        has_log_prob: bool,
        patient: bool,
        longest: float = LONGEST_PIECE,
    ) -> None:
        self._buffer, self._layout, self._rollout = buffer, layout, rollout
        self._has_log_prob, self._patient, self._longest = has_log_prob, patient, longest
        self._waiting: OrderedDict[int, list[Step]] = OrderedDict()
        self._count = 0
        self._ready: deque[Step] = deque()
        """In their order for the buffer, where a rollout has no room for them yet."""
        self._is_shared = False
        """Until steps first come out of order, as those of two streams do, none waits."""
        self._expected: list[int] | None = None  # the episode and index of a step that is in order
        self._following: list[int] | None = None  # of one that follows the buffer's last

    @property
    def is_full(self) -> bool:
        return 0 < self._rollout <= self._buffer.vector_steps

    def add(self, step: Step) -> None:
        place = [step.episode, step.index]
        self._is_shared |= place != (self._expected or [step.episode, 0])
        if not self._is_shared:
            self._ready.append(step)
            self._expected = [step.episode, step.index + 1]
            return
        self._waiting.setdefault(step.episode, []).append(step)
        self._count += 1
        if len(self._waiting[step.episode]) >= self._longest:
            self._release(step.episode)

    def close(self, episode: int) -> None:
        """No more of its steps will come."""
        if self._expected and self._expected[0] == episode:
            self._expected = None
        if episode in self._waiting:
            self._release(episode)

    def write(self, step: int, is_last: bool) -> None:
        """Put in what may wait no longer, at that step of the run."""
        while self._count and (is_last or self._count > self._may_wait(step)):
            self._release(next(iter(self._waiting)))
        while self._ready and (is_last or not self.is_full):
            self._put(self._ready.popleft())

    def _may_wait(self, step: int) -> float:
        if not self._rollout:
            return step // 2 if self._patient else min(step // 8, MOST_WAITING)
        room = self._rollout - self._buffer.vector_steps - len(self._ready)
        return math.inf if self._patient else room - 1

    def _release(self, episode: int) -> None:
        piece = self._waiting.pop(episode)
        self._count -= len(piece)
        self._ready += sorted(piece, key=attrgetter("index"))

    def _put(self, step: Step) -> None:
        if [step.episode, step.index] != self._following or not (step.follows or self._patient):
            self._buffer.cut()
        self._following = [step.episode, step.index + 1]
        row, layout = step.row, self._layout
        transition = Transition(
            obs=layout.obs(row),
            action=(),
            reward=np.array([step.reward]),
            next_obs=layout.next_obs(row),
            terminated=np.array([step.terminated]),
            truncated=np.array([step.truncated]),
            mask=row["mask"],
            next_mask=row["next_mask"],
            episodes=_ENDED * (step.terminated or step.truncated),
            extras={name: np.array([x]) for name, x in step.extras.items()},
        )
        states = (row["state"], row["next_state"]) if row["state"].size else ()
        log_prob = row["log_prob"] if self._has_log_prob else None
        self._buffer.add(transition, Decision(row["action"], states, log_prob))

    def state_dict(self) -> State:
        return {
            "waiting": self._layout.pack(x for piece in self._waiting.values() for x in piece),
            "ready": self._layout.pack(self._ready),
            "places": [self._is_shared, self._expected, self._following],
        }

    def load_state_dict(self, state: State) -> None:
        self._is_shared, self._expected, self._following = state["places"]
        self._ready, self._waiting = deque(self._layout.unpack(state["ready"])), OrderedDict()
        for step in self._layout.unpack(state["waiting"]):
            self._waiting.setdefault(step.episode, []).append(step)
        self._count = sum(map(len, self._waiting.values()))
