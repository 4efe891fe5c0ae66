"""Collecting in another process, while this one learns. Legend: N envs."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from canter.core.errors import EnvError, UsageError
from canter.core.launch import WORKER_TIMEOUT
from canter.core.options import Declared, Option, check_names
from canter.core.specs import EnvSpec
from canter.envs import Child, ChildDied, make_envs
from canter.envs.sources import as_source
from canter.evaluation.evaluator import snapshot
from canter.policies.policy import Policy
from canter.training.background.process import ALIVE, Plan
from canter.training.background.steps import Steps


class AsyncCollector:
    """A process that plays the latest weights that were pushed to it. Close it when done.

    It takes the arguments of ``make_envs``. What it returns never depends on when it is asked for.
    """

    spec: EnvSpec

    def __init__(self, env: Any, n_envs: int | None = None, **settings: Any) -> None:
        check_names(
            "argument of AsyncCollector:", settings, inspect.signature(make_envs).parameters
        )
        making = [settings.pop(name, unset) for name, unset in _MAKING]
        self.source = source = as_source(env, *making)
        source.send(source)  # an env that cannot be sent is refused here
        self._child = Child(
            "canter.training.background.process:serve", source, {"n_envs": n_envs, **settings}
        )
        self._policy: Policy | None = None
        self._weights: dict[str, Any] | None = None
        self._busy = self._closed = self._has_stepped = False
        self.seconds = {"acting": 0.0, "env": 0.0}
        """What the process has spent on each."""
        try:
            spec, self._patience = self._request("describe")
            self.spec = spec
        except BaseException:
            self.close()
            raise

    def push(self, policy: Policy) -> None:
        """Take a snapshot of the weights, for every ``start`` from now on."""
        if not isinstance(policy, Policy):
            raise UsageError(f"push takes learner.policy, not a {type(policy).__name__}.")
        if self._policy is None:
            self._request("adopt", snapshot(policy))
        elif policy.description != self._policy.description:
            raise UsageError("this policy is of another kind than the first. Make a new collector.")
        else:
            weights = policy.state_dict().items()
            self._weights = {name: x.cpu().numpy().copy() for name, x in weights}
        self._policy = policy

    def set_exploration(self, levels: float | Sequence[float] | None) -> None:
        """An ε, or a scale of action noise, for each env. ``None`` goes back to the schedule."""
        n_envs = self.spec.n_envs
        if not hasattr(self._pushed().rule.exploration(1), "levels"):
            raise UsageError(
                "this policy explores by sampling, so it has no level to set. Those of DQN, TD3 "
                "and their kin do."
            )
        if levels is not None:
            levels = Declared("levels", tuple[float, ...], Option("", low=0), None).convert(levels)
            if len(levels) not in (1, n_envs):  # type: ignore[arg-type]
                raise UsageError(f"give one level, or one for each of the {n_envs} envs.")
        self._request("explore", None if levels is None else np.resize(levels, n_envs))

    def start(
        self, steps: int | None = None, *, episodes: int | None = None, random: bool = False
    ) -> None:
        """Begin on ``steps``, or on whole ``episodes``, for which those in progress are dropped."""
        if (steps is None) == (episodes is None):
            raise UsageError("start takes steps= or episodes=, one of them.")
        name, given = ("episodes", episodes) if steps is None else ("steps", steps)
        count = Declared(name, int, Option("", low=1), None).convert(given)
        self.start_plan([(count, random)], steps is None)

    def poll(self) -> Steps | None:
        """The steps, if they are all there. It does not wait for them."""
        while not self._busy or self._child.poll():
            if (steps := self._hear_from_play()) is not None:
                return steps
        return None

    def wait(self) -> Steps:
        """The steps of the last ``start``. They move the policy's schedules on."""
        while (steps := self._hear_from_play()) is None:
            pass
        return steps

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each env, or read an attribute."""
        return self.ask("envs", "call", name, *args, **kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self.ask("envs", "set_attr", name, value)

    def seeds_used(self, seeds: Sequence[int]) -> list[int]:
        return self.ask("envs", "seeds_used", seeds)

    def close(self) -> None:
        """End the process. Steps that were not waited for are given up."""
        self._closed = True
        self._child.close(grace=0 if self._busy else 5)
        self._busy = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pushed(self) -> Policy:
        if self._policy is None:
            raise UsageError("this collector has no policy yet. Call push(learner.policy) first.")
        return self._policy

    def start_plan(self, plan: Plan, episodes: bool = False) -> None:
        self._send("play", self._weights, dict(vars(self._pushed().clock)), plan, episodes)
        self._weights = None

    def _hear_from_play(self) -> Steps | None:
        if not self._busy:
            raise UsageError("nothing is being collected. Call start first.")
        # Its first step may have to wait for a compiler.
        least = 0 if self._has_stepped else WORKER_TIMEOUT
        patience = self._patience and max(self._patience, least)
        try:
            answer = self._answer(patience)
        except TimeoutError:
            self.close()
            raise EnvError(
                "an env of the collecting process hangs. Raise worker_timeout if it is only slow."
            ) from None
        self._has_stepped = True
        if answer == ALIVE:
            return None
        steps, seconds = answer
        self._pushed().clock.step += steps.score.steps
        for name, spent in seconds.items():
            self.seconds[name] += spent
        return steps

    def ask(self, whom: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._request("ask", whom, method, args, kwargs)

    def _request(self, method: str, *arguments: Any) -> Any:
        self._send(method, *arguments)
        return self._answer()

    def _send(self, method: str, *arguments: Any) -> None:
        if self._closed:
            raise UsageError("this collector is closed. Make a new one.")
        if self._busy:
            raise UsageError("this collector is still at work. Call wait first.")
        try:
            self._child.send((method, arguments))
        except ChildDied as error:
            raise _died(error) from None
        self._busy = True

    def _answer(self, timeout: float | None = None) -> Any:
        try:
            answer = self._child.recv(timeout)
        except ChildDied as error:
            raise _died(error) from None
        self._busy = isinstance(answer, str) and answer == ALIVE
        if isinstance(answer, Exception):
            raise answer
        return answer


_MAKING = (("env_kwargs", None), ("wrappers", ()), ("frame_stack", 1))


def _died(error: ChildDied) -> EnvError:
    return EnvError(
        f"the collecting process ended: {error}. If an env crashed it, set workers=1, so that the "
        "env has a process of its own that is restarted."
    )
