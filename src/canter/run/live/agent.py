"""``LiveAgent``."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch

from canter.core.errors import UsageError, notice
from canter.envs.faults import Fault
from canter.envs.values import ActionGuard, numbers
from canter.policies.policy import Policy
from canter.run.live.background import BackgroundLearning
from canter.run.live.learning import Learning, LocalLearning
from canter.run.live.plan import Masks, make_plan
from canter.run.train import IfExists
from canter.training.live.inputs import Inputs, as_flag, as_key, as_reward
from canter.training.live.steps import Call, Key, Step

Info = Mapping[str, Any] | None


class LiveAgent:
    """Learns in a system that calls it: ``act``, and then ``observe`` what came of that.

    ``algorithm``, ``out``, ``if_exists`` and ``settings`` are as in ``train``. With ``background``,
    another process takes the updates. A call that is refused changes nothing, and one that has
    returned is in the folder. Close the agent when done, or use it in a ``with``.
    """

    def __init__(
        self,
        algorithm: Any,
        observation_space: Any,
        action_space: Any,
        *,
        out: str | os.PathLike[str] | None = None,
        if_exists: IfExists = "error",
        background: bool = False,
        masks: Masks = True,
        **settings: Any,
    ) -> None:
        spaces = observation_space, action_space
        plan = make_plan(algorithm, spaces, masks, out, if_exists, background, settings)
        with _outside_inference_mode():
            self._learning: Learning = (BackgroundLearning if background else LocalLearning)(plan)
        self._finalizer = weakref.finalize(self, _close, self._learning, os.getpid())
        self._actor, self._streams = self._learning.actor, self._learning.streams
        facts, self._layout = self._learning.facts, self._actor.layout
        self._inputs = Inputs(self._layout, facts.given_obs, facts.frame_stack, facts.step_keys)
        self._actions = ActionGuard(plan.action)
        self._lock, self._is_busy, self._was_done = threading.RLock(), False, False
        self._restored = set(self._streams.open)
        """The streams that were open at the restart, and have not been heard of since."""
        self._began_over = self._learning.is_over
        self._said: set[str] = set()

    @property
    def step(self) -> int:
        """How many steps have been given their rewards, up to ``steps``."""
        return self._learning.step

    @property
    def done(self) -> bool:
        """Whether the run has reached ``steps``, or a callback has stopped it.

        ``act`` is then greedy, and nothing more is learned.
        """
        is_open = self._finalizer.alive and not self._learning.has_failed
        return self._learning.is_over if is_open else self._was_done

    @property
    def policy(self) -> Policy:
        """The one that acts."""
        return self._actor.policy

    @property
    def path(self) -> Path | None:
        return self._learning.facts.path

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each."""
        return self._learning.metrics

    @property
    def keys(self) -> list[Key]:
        """Those of the streams that are in an episode."""
        with self._lock:
            return list(self._streams.open)

    @property
    def tickets(self) -> list[int]:
        """Those whose rewards are still to come."""
        with self._lock:
            return list(self._streams.unpaid)

    def act(self, obs: Any, mask: Any = None, *, key: Any = None) -> Any:
        """The action to take in the stream ``key``, with exploration, in the space's own form."""
        with self._calling("act"):
            key, row = as_key(key), self._layout.new()
            before = self._streams.latest(key)
            has_mask = self._inputs.before(row, obs, mask, before and before.row)
            if before and key in self._restored:
                if not (before.is_observed and self._layout.continues(row, before.row)):
                    self._take(Call("drop", key))
                    before = None
                    self._inputs.before(row, obs, mask, None)
            elif before and not before.is_observed:
                raise UsageError(
                    f"act was called twice{_for(key)}. Call observe between the two, or defer if "
                    "the reward comes later, or drop if the episode is lost. Give each stream a "
                    "key of its own."
                )
            chosen = self._learning.choose(row, before and before.row, has_mask)
            action = self._actions.rows(chosen)[0]
            self._take(Call("act", key, has_mask=has_mask, data=self._layout.data(row, "act")))
            if not self._streams.open[key].latest.follows:
                self._say(
                    f"act's observation{_for(key)} is not the last that was observed, as it was "
                    "before. If an episode is lost, call drop."
                )
            return action

    def observe(
        self,
        reward: float,
        next_obs: Any,
        terminated: bool = False,
        truncated: bool = False,
        info: Info = None,
        *,
        key: Any = None,
        action: Any = None,
        next_mask: Any = None,
    ) -> None:
        """What came of that stream's action. ``action`` is the one taken, if it was another."""
        with self._calling("observe"):
            outcome = next_obs, terminated, truncated, info, action, next_mask
            self._observe(as_key(key), as_reward(reward), *outcome)

    def defer(
        self,
        next_obs: Any,
        terminated: bool = False,
        truncated: bool = False,
        info: Info = None,
        *,
        key: Any = None,
        action: Any = None,
        next_mask: Any = None,
    ) -> int:
        """``observe``, where the reward is not known yet. Returns a ticket for ``reward``."""
        with self._calling("defer"):
            if self.policy.sees_reward:
                raise UsageError(
                    "this policy's memory sees each reward before its next action, so none can "
                    "come late. Take reward out of memory_inputs."
                )
            outcome = next_obs, terminated, truncated, info, action, next_mask
            was_over = self._learning.is_over
            ticket = self._observe(as_key(key), None, *outcome)
            if not was_over:
                return ticket
            # It is not stored, so a longer run would give its number to another action.
            if ticket in self._streams.unpaid:
                self._take(Call("forgo", ticket=ticket))
            return -2 - ticket

    def reward(self, ticket: int, reward: float, info: Info = None) -> None:
        """The reward that ``defer`` left open, with any step keys that came late too."""
        with self._calling("reward"):
            if (step := self._unpaid(ticket)) is None:
                return
            extras = self._inputs.extras(info)
            self._require_limits({**step.extras, **extras})
            self._take(Call("reward", None, step.ticket, as_reward(reward), extras))

    def drop(self, key: Any = None, *, ticket: int | None = None) -> None:
        """That stream's episode is lost, if it is in one. Or that ticket's reward will never come.

        All other steps are kept. Nothing is joined across the gap, or taken for a termination.
        """
        with self._calling("drop"):
            if ticket is not None and key is not None:
                raise UsageError("drop takes a key or a ticket, not both. Call it for each.")
            if ticket is not None:
                if step := self._unpaid(ticket):
                    self._take(Call("forgo", ticket=step.ticket))
            elif (key := as_key(key)) in self._streams.open:
                self._take(Call("drop", key))
            elif key in self._streams.unpaid:
                raise UsageError(
                    f"{key} is a ticket, and the key of no open stream. To give its reward up, "
                    f"call drop(ticket={key})."
                )

    def wait(self) -> None:
        """Until the background has learned from all so far. Other threads' calls wait too."""
        with self._calling("wait"):
            self._learning.wait()

    def close(self, wait: bool = True) -> None:
        """Save the run. Without ``wait``, the background leaves what it has yet to learn."""
        with self._lock:
            self._refuse_if_busy("close")
            self._was_done = self.done
            if self._finalizer.detach():
                self._learning.close(wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(wait=kind is None or issubclass(kind, Exception))

    def __repr__(self) -> str:
        path = f", path={str(self.path)!r}" if self.path else ""
        return f"LiveAgent(step={self.step}, steps={self._learning.facts.budget}{path})"

    def _observe(
        self,
        key: Key,
        reward: float | None,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Info,
        action: Any,
        next_mask: Any,
    ) -> int:
        step = self._streams.latest(key)
        if step is None or step.is_observed:
            if self._began_over:
                return -1  # it may have acted after its end, which no restart remembers
            raise UsageError(
                f"no action{_for(key)} is waiting for its outcome. Call act first, with the same "
                "key, and observe once for each action."
            )
        ends = as_flag("terminated", terminated), as_flag("truncated", truncated)
        row, extras = step.row.copy(), self._inputs.extras(info)
        has_mask = self._inputs.after(row, next_obs, next_mask, *ends)
        if action is not None:
            self._actor.correct(row, self._inputs.action(action, row, self.policy.layout))
        if reward is not None:
            self._require_limits(extras)
            self._actor.pay(row, reward)
        if ends == (False, True) and self._streams.has_masks and not has_mask:
            self._say("after a time limit, every action counts as legal unless next_mask is given.")
        last = numbers(0, info, ()) if any(ends) else {}
        data = self._layout.data(row, "observe")
        self._take(Call("observe", key, None, reward, extras, last, *ends, has_mask, data))
        return step.ticket

    def _take(self, call: Call) -> None:
        self._learning.take(call)
        if call.ticket is None:
            self._restored.discard(call.key)

    def _unpaid(self, ticket: Any) -> Step | None:
        """``None`` for a ticket from after the run's end, whose reward is of no use."""
        is_whole = isinstance(ticket, Integral)
        if is_whole and ticket < 0:
            return None
        if (step := self._streams.unpaid.get(int(ticket)) if is_whole else None) is None:
            raise UsageError(
                f"no reward is due for the ticket {ticket!r:.40}. Pass what defer returned, once, "
                "and then the reward."
            )
        return step

    def _require_limits(self, extras: Mapping[str, float]) -> None:
        for key in self._learning.facts.limits:
            if key not in extras:
                raise UsageError(f"a limit needs its cost at every step. Pass info={{{key!r}: x}}.")

    def _say(self, message: str) -> None:
        if (topic := message[:16]) not in self._said:
            self._said.add(topic)
            notice(message)

    def _refuse_if_busy(self, name: str) -> None:
        if self._is_busy:
            raise UsageError(f"{name} was called from within another call of this agent.")

    @contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        with self._lock, _outside_inference_mode():
            self._refuse_if_busy(name)
            if self._learning.has_failed or not self._finalizer.alive:
                how = "has failed" if self._learning.has_failed else "is closed"
                way = " To go on, open it with if_exists='resume'." * bool(self.path)
                raise UsageError(f"this agent {how}, so it takes no more calls.{way}")
            self._is_busy = True
            try:
                self._learning.check()
                yield
            except Fault as fault:
                raise UsageError(f"in {name}{_reworded(fault)}") from None
            finally:
                self._is_busy = False


def _outside_inference_mode() -> AbstractContextManager[Any]:
    """Code that serves a model is often inside it, where no update could be taken."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def _reworded(fault: Fault) -> str:
    """A fault speaks of what an env has returned."""
    return f", {fault.text.replace('. Return ', '. Give ').replace(' in the env.', '.')}"


def _for(key: Key) -> str:
    return "" if key is None else f" for the key {key!r:.60}"


def _close(learning: Learning, owner: int) -> None:
    if os.getpid() == owner:  # a fork runs its parent's finalizers too
        learning.close(wait=False)
