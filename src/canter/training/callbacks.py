"""The user's hooks into a run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.core.batches import Episode, host_copy
from canter.core.errors import StorageError, UsageError, notice, unknown
from canter.core.names import package_of, resolve
from canter.core.protocols import Envs, State
from canter.core.scores import Score
from canter.storage import check_storable
from canter.tracking import RunLog

if TYPE_CHECKING:  # it loads PyTorch, which a sweep does without
    from canter.training.stopping import Stopping

HOOKS = ("on_start", "on_round", "on_evaluation", "on_checkpoint", "on_end")


class RoundRecord:
    """The training episodes and the step keys of the round in progress, or just ended."""

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self.extras: list[dict[str, Any]] = []

    def add(self, episodes: Sequence[Episode], extras: Mapping[str, Any]) -> None:
        self.episodes += episodes
        if extras:
            self.extras.append({name: host_copy(x) for name, x in extras.items()})

    def clear(self) -> None:
        self.episodes.clear()
        self.extras.clear()

    def state_dict(self) -> State:
        return {"episodes": Score(tuple(self.episodes)).to_json(), "extras": list(self.extras)}

    def load_state_dict(self, state: State) -> None:
        self.episodes = list(Score.from_json(state["episodes"]).episodes)
        self.extras = list(state["extras"])


class Context:
    """What a callback is given."""

    def __init__(
        self,
        learner: Any,
        envs: Envs | None,
        path: Path | None,
        log: RunLog,
        round: RoundRecord,
        stopping: "Stopping",
    ) -> None:
        self.learner, self.path = learner, path
        self.score: Score | None = None
        """The latest evaluation. Its own ``step`` says when its policy was taken."""
        self._envs, self._log, self._round, self._stopping = envs, log, round, stopping

    @property
    def step(self) -> int:
        return self.learner.engine.clock.step

    @property
    def train_score(self) -> Score:
        """The training episodes of this rank that ended in the latest round."""
        return Score(tuple(self._round.episodes), self.step)

    @property
    def extras(self) -> dict[str, Any]:
        """The step keys of this rank's latest round, as [time, envs], or [time, envs, agents]."""
        rows = self._round.extras
        latest = rows[-1] if rows else {}
        return {k: np.array([row.get(k, 0 * x) for row in rows]) for k, x in latest.items()}

    @property
    def rank(self) -> int:
        """Which process of a data-parallel run this is. Each has its own callbacks and envs."""
        return self.learner.engine.ranks.rank

    @property
    def envs(self) -> Envs:
        """The training envs, for ``call`` and ``set_attr``."""
        if self._envs is None:
            raise UsageError("an offline run has no training envs.")
        return self._envs

    def log(self, name: str, value: float) -> None:
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise UsageError(
                f"cannot log {name!r}: a metric is one number, not {value!r:.60}."
            ) from None
        self._log.metrics(self.step, {str(name): number})

    def stop(self) -> None:
        """End the run after this round. It can be resumed."""
        self._stopping.request()


class Callbacks:
    def __init__(self, given: Sequence[Any], context: Context) -> None:
        self.context = context
        self._callbacks = [_made(callback) for callback in given]
        self._hooks = {
            hook: [getattr(each, hook) for each in self._callbacks if hasattr(each, hook)]
            for hook in HOOKS
        }
        # Canter's own callbacks never touch the learner.
        users = [each for each in self._callbacks if package_of(each) != "canter"]
        self._users_hooks = {hook for hook in HOOKS for each in users if hasattr(each, hook)}
        self.hear_every_round = any(
            hasattr(each, "on_round") and not _only_polls(each) for each in self._callbacks
        )
        self.state_dict()  # so that state which cannot be saved is refused before training

    def fire(self, hook: str) -> None:
        if hook not in self._users_hooks:
            self._call(hook)
            return
        engine = self.context.learner.engine
        with engine.shared_randomness(hook):  # which reset_parameters draws from
            self._call(hook)
        if hook != "on_end":
            engine.check_wiring()

    def _call(self, hook: str) -> None:
        for method in self._hooks[hook]:
            method(self.context)

    def state_dict(self) -> State:
        state = {name: callback.state_dict() for name, callback in self._stateful().items()}
        try:
            check_storable(state)
        except (StorageError, TypeError, ValueError) as error:
            raise UsageError(f"a callback's state_dict() cannot be saved: {error}") from None
        return state

    def load_state_dict(self, state: State) -> list[str]:
        """Returns the reasons, if any, why the run cannot go on exactly."""
        present = self._stateful()
        for name, callback in present.items():
            if name in state:
                callback.load_state_dict(state[name])
        return [f"it is without its callback {name}" for name in state if name not in present]

    def _stateful(self) -> dict[str, Any]:
        """By class name, with a number from the second of a class on."""
        seen: Counter[str] = Counter()
        found = {}
        for callback in self._callbacks:
            if hasattr(callback, "state_dict"):
                name = type(callback).__name__
                seen[name] += 1
                found[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        return found


def _only_polls(callback: Any) -> bool:
    """Whether the last round of each stretch is enough for it, as for a sweep's own callback."""
    return package_of(callback) == "canter" and getattr(callback, "only_polls", False)


def _made(callback: Any) -> Any:
    if isinstance(callback, str):
        callback = resolve(callback)
        callback = callback() if callable(callback) else callback
    if isinstance(callback, type):
        raise UsageError(
            f"the callback {callback.__name__} is a class. Pass {callback.__name__}()."
        )
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise UsageError(
            f"the callback {type(callback).__name__} needs both state_dict() and "
            "load_state_dict(state), or a resumed run would lack its state."
        )
    if not any(hasattr(callback, hook) for hook in HOOKS):
        for name in dir(callback):
            if name.startswith(("on_", "_on_")):
                raise unknown("callback method", name, HOOKS)
        raise UsageError(
            f"a callback is an object with any of {', '.join(HOOKS)}; got {callback!r}."
        )
    for name in dir(callback):
        if name.startswith(("on_", "_on_")) and name not in HOOKS:
            notice(
                f"{type(callback).__name__}.{name} is never called. Hooks are {', '.join(HOOKS)}."
            )
    return callback
