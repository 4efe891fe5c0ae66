"""Collecting in another process, while this one learns. Legend: N envs."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Self

import numpy as np

from canter.core.errors import EnvError, UsageError, first_line
from canter.core.launch import WORKER_TIMEOUT
from canter.core.options import Declared, Option, check_names
from canter.core.protocols import Actor
from canter.core.specs import EnvSpec
from canter.envs import make_envs
from canter.envs.sources import SOURCE_SETTINGS, as_source
from canter.evaluation.evaluator import snapshot
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.actor import PolicyActor
from canter.policies.policy import Policy
from canter.processes.child import ChildDied
from canter.processes.remote import Remote, encode
from canter.training.background.process import CollectingProcess, Result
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
        making = {name: settings.pop(name) for name in SOURCE_SETTINGS if name in settings}
        self.source = source = as_source(env, **making)
        source.send(source)  # an env that cannot be sent is refused here
        settings["n_envs"] = n_envs
        self._remote = Remote(CollectingProcess, source, settings, explain=_failed)
        self._policy: Policy | MultiAgentPolicy | None = None
        self._weights: dict[str, Any] | None = None
        self._closed = self._has_stepped = False
        try:
            self.spec, self._patience = self._request("describe")
        except BaseException:
            self.close()
            raise

    def push(self, policy: Policy) -> None:
        """Take a snapshot of the weights, for every ``start`` from now on."""
        if not isinstance(policy, Policy):
            raise UsageError(f"push takes learner.policy, not a {type(policy).__name__}.")
        if self._policy is None:
            self.adopt(PolicyActor, policy)
        elif policy.description != self._policy.description:
            raise UsageError("this policy is of another kind than the first. Make a new collector.")
        self._policy = policy
        self.take_weights()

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
        amounts = (None, count) if steps is None else (count, None)
        self.begin("collect", *amounts, random)

    def poll(self) -> Steps | None:
        """The steps, if they are all there. It does not wait for them."""
        with _reporting_death():
            is_ready = not self._remote.busy or self._remote.ready()
        return self.wait() if is_ready else None

    def wait(self) -> Steps:
        """The steps of the last ``start``. They move the policy's schedules on."""
        steps, _ = self.receive()
        self._pushed().clock.step += steps.score.steps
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
        self._remote.close(5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def adopt(self, make_actor: Callable[..., Actor], policy: Policy | MultiAgentPolicy) -> None:
        self._request("adopt", make_actor, snapshot(policy))
        self._policy = policy

    def take_weights(self) -> None:
        weights = self._pushed().state_dict().items()
        self._weights = {name: x.cpu().numpy().copy() for name, x in weights}

    def begin(self, method: str, *arguments: Any) -> None:
        """Have ``CollectingProcess`` collect in that way, with the weights that were last taken."""
        self._send("play", self._weights, dict(vars(self._pushed().clock)), method, *arguments)
        self._weights = None

    def receive(self) -> Result:
        if self._closed or not self._remote.busy:
            raise UsageError("nothing is being collected. Call start first.")
        # Its first step may have to wait for a compiler.
        least, began = 0 if self._has_stepped else WORKER_TIMEOUT, perf_counter()
        try:
            with _reporting_death():
                steps, seconds = self._remote.receive(self._patience and max(self._patience, least))
        except TimeoutError:
            self.close()
            raise EnvError(
                "an env of the collecting process hangs. Raise worker_timeout if it is only slow."
            ) from None
        self._has_stepped = True
        return steps, {**seconds, "waiting": perf_counter() - began}

    def ask(self, whom: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._request("ask", whom, method, args, kwargs)

    def _pushed(self) -> Any:
        if self._policy is None:
            raise UsageError("this collector has no policy yet. Call push(learner.policy) first.")
        return self._policy

    def _request(self, method: str, *arguments: Any) -> Any:
        self._send(method, *arguments)
        with _reporting_death():
            return self._remote.receive()

    def _send(self, method: str, *arguments: Any) -> None:
        if self._closed:
            raise UsageError("this collector is closed. Make a new one.")
        if self._remote.busy:
            raise UsageError("this collector is still at work. Call wait first.")
        self._remote.send(encode(method, *arguments))


def _failed(error: Exception) -> EnvError:
    return EnvError(f"the collecting process failed: {first_line(error)}")


@contextmanager
def _reporting_death() -> Iterator[None]:
    try:
        yield
    except ChildDied as error:
        raise EnvError(
            f"the collecting process ended: {error}. If an env crashed it, set workers=1, so that "
            "the env has a process of its own that is restarted."
        ) from None
