"""Where each of a live agent's streams stands, and which rewards are still to come."""

from dataclasses import dataclass, field
from typing import NamedTuple

from canter.core.protocols import State
from canter.training.live.steps import Call, Key, RowLayout, Step, from_json


@dataclass(eq=False)
class Trajectory:
    """An episode, until it is over and all its rewards are in."""

    latest: Step
    key: Key
    is_over: bool = False
    is_whole: bool = True
    unpaid: int = 0
    total_reward: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    info: dict[str, float] = field(default_factory=dict)


class Effect(NamedTuple):
    """What one call has brought about."""

    paid: Step | None = None
    complete: Step | None = None
    """A step that has all that a buffer needs of it."""
    closed: Trajectory | None = None


class Streams:
    """It takes only calls that are in order, which its user sees to."""

    def __init__(self, layout: RowLayout) -> None:
        self.layout = layout
        self.calls = 0
        self.has_masks = False
        self.open: dict[Key, Trajectory] = {}
        self.unpaid: dict[int, Step] = {}
        """The observed steps that lack their rewards, by ticket."""
        self._trajectories: dict[int, Trajectory] = {}
        self._exact = 0
        """How many more steps began exactly where the one before ended, than did not."""

    def latest(self, key: Key) -> Step | None:
        return self.open[key].latest if key in self.open else None

    def apply(self, call: Call) -> Effect:
        effect: Effect = getattr(self, f"_{call.kind}")(call)
        self.calls += 1
        return effect

    def _act(self, call: Call) -> Effect:
        row, ticket = self.layout.fill(self.layout.new(), call), self.calls
        self.has_masks |= call.has_mask
        if (before := self.latest(call.key)) is None:
            begun = Trajectory(Step(row, ticket, ticket, 0), call.key)
            self.open[call.key] = self._trajectories[ticket] = begun
            return Effect()
        # Where the caller reads its sensors anew for each action, a difference means nothing.
        # Where it passes each observation on as it is, one is a gap that it has not told of.
        is_exact = self.layout.continues(row, before.row)
        follows = is_exact or self._exact <= 0
        self._exact += 1 if is_exact else -1
        self.open[call.key].latest = Step(row, ticket, before.episode, before.index + 1, follows)
        if before.lacks_mask and follows:
            before.row["next_mask"] = row["mask"]
        return Effect(complete=_with_mask(before))

    def _observe(self, call: Call) -> Effect:
        trajectory = self.open[call.key]
        step, ends = trajectory.latest, call.terminated or call.truncated
        self.layout.fill(step.row, call)
        step.is_observed, step.terminated, step.truncated = True, call.terminated, call.truncated
        step.lacks_mask = self.has_masks and not (call.has_mask or ends)
        self.unpaid[step.ticket] = step
        trajectory.unpaid += 1
        if ends:
            self.open.pop(call.key).is_over = True
            trajectory.info = dict(call.info)
        if call.reward is not None:
            return self._reward(call._replace(ticket=step.ticket))
        step.extras = dict(call.extras)
        return Effect()

    def _reward(self, call: Call) -> Effect:
        assert call.reward is not None
        step, trajectory = self._settle(call)
        step.reward, step.extras = call.reward, {**step.extras, **call.extras}
        trajectory.total_reward += call.reward
        for name, value in step.extras.items():
            trajectory.sums[name] = trajectory.sums.get(name, 0.0) + value
        return Effect(step, None if step.lacks_mask else step, self._closed(trajectory))

    def _forgo(self, call: Call) -> Effect:
        _, trajectory = self._settle(call)
        trajectory.is_whole = False
        return Effect(closed=self._closed(trajectory))

    def _drop(self, call: Call) -> Effect:
        trajectory = self.open.pop(call.key)
        trajectory.is_over, trajectory.is_whole = True, False
        return Effect(None, _with_mask(trajectory.latest), self._closed(trajectory))

    def _settle(self, call: Call) -> tuple[Step, Trajectory]:
        assert call.ticket is not None
        step = self.unpaid.pop(call.ticket)
        trajectory = self._trajectories[step.episode]
        trajectory.unpaid -= 1
        return step, trajectory

    def _closed(self, trajectory: Trajectory) -> Trajectory | None:
        if trajectory.is_over and not trajectory.unpaid:
            return self._trajectories.pop(trajectory.latest.episode)
        return None

    def state_dict(self) -> State:
        trajectories = self._trajectories.values()
        return {
            "counts": [self.calls, self.has_masks, self._exact],
            "unpaid": self.layout.pack(self.unpaid.values()),
            "latest": self.layout.pack(each.latest for each in trajectories),
            "trajectories": [[*vars(each).values()][1:] for each in trajectories],
        }

    def load_state_dict(self, state: State) -> None:
        self.calls, self.has_masks, self._exact = state["counts"]
        self.unpaid = {step.ticket: step for step in self.layout.unpack(state["unpaid"])}
        pairs = zip(self.layout.unpack(state["latest"]), state["trajectories"], strict=True)
        self._trajectories = {
            step.episode: Trajectory(self.unpaid.get(step.ticket, step), from_json(key), *rest)
            for step, (key, *rest) in pairs
        }
        self.open = {x.key: x for x in self._trajectories.values() if not x.is_over}


def _with_mask(step: Step) -> Step | None:
    """It waits for its next mask no longer. Returns it, if that was all that it lacked."""
    waited, step.lacks_mask = step.lacks_mask, False
    return step if waited and step.reward is not None else None
