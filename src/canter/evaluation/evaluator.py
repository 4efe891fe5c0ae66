"""Scores on fixed seeds, in this process or in workers."""

import copy
import functools
import inspect
import math
import queue
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from canter.config.trainer_settings import EVAL_EPISODES, MAX_STEPS
from canter.core.batches import Episode
from canter.core.errors import EnvError, UsageError, first_line, notice
from canter.core.options import Declared, Option, check_names
from canter.core.scores import Score
from canter.core.seeds import HELD_OUT_SEEDS
from canter.core.specs import RANDOM, is_random
from canter.envs import EpisodeRunner
from canter.envs.info_keys import InfoCheck
from canter.envs.sharing import keeping_open
from canter.envs.sources import BATCH_SLOTS, SOURCE_SETTINGS, as_source
from canter.evaluation.chance import Chance
from canter.evaluation.episodes import SLOTS, Request, Scorer
from canter.multiagent.matches import Match
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.policy import Policy
from canter.policies.rules import as_rule
from canter.processes.child import ChildDied
from canter.processes.remote import Remote, encode

_EPISODES = Declared("episodes", int | None, Option("", low=1, high=10**6), EVAL_EPISODES)
_POLICIES = (Policy, MultiAgentPolicy)
_SEEDS = Declared("seeds", tuple[int, ...], Option("", low=0), None)


def snapshot(policy: Any) -> Any:
    """A frozen copy on the CPU, which training can no longer change. A rule is not copied."""
    return copy.deepcopy(policy).cpu().eval() if isinstance(policy, _POLICIES) else as_rule(policy)


def _seeds(episodes: int | None, seeds: Iterable[int] | None) -> list[int]:
    count = _EPISODES.convert(episodes)
    if seeds is None:
        return list(HELD_OUT_SEEDS[: count or _EPISODES.default])
    if not isinstance(seeds, Iterable):
        raise UsageError(f"seeds is a list, such as [{seeds}]. For a number of them, use episodes.")
    listed = list(_SEEDS.convert(list(seeds)))
    if not listed or count not in (None, len(listed)):
        raise UsageError(
            f"got {len(listed)} seeds, and each is one episode. Give seeds or episodes."
        )
    return listed


class Evaluator:
    """Plays each seed exactly once. ``workers`` changes when scores arrive, and not what they are.

    ``submit`` takes a snapshot and, with workers, returns at once. ``poll`` and ``wait`` hand back
    the scores in the order submitted.

    In a game, the policy takes one ``side``, or each in turn, and ``opponent`` takes the rest: a
    policy, a function or ``"random"``. With no opponent the policy plays every agent.
    """

    def __init__(
        self,
        env: Any,
        episodes: int | None = None,
        *,
        seeds: Iterable[int] | None = None,
        workers: int = 0,
        deterministic: bool = True,
        max_steps: int = MAX_STEPS,
        info_keys: Sequence[str] = (),
        transitions: bool = False,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        frame_stack: int = 1,
        action_repeat: int | None = None,
        step_keys: Sequence[str] = (),
        entities: Any = (),
        opponent: Any = None,
        side: str | None = None,
        worker_timeout: float | None = None,
    ) -> None:
        self.seeds = _seeds(episodes, seeds)
        if workers < 0 or max_steps < 1:
            raise UsageError(
                "an evaluation takes workers of at least 0, and max_steps of at least 1."
            )
        source = as_source(
            env, env_kwargs, wrappers, frame_stack, step_keys, action_repeat, entities
        )
        self._source = source.changed(with_state=False)
        self._facing = None if opponent is None and side is None else (snapshot(opponent), side)
        self.info_keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        self._settings = (deterministic, max_steps, transitions)
        self._timeout = worker_timeout
        self._scorer = Scorer(self._source, self.info_keys)
        self._pending: deque[tuple[int, list[Future[list[Episode]]]]] = deque()
        self._said: set[str] = set()
        self._closed = False
        self._workers: list[Remote] = []
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(workers) if workers else None
        if workers:
            self._source.send(self._source)  # an env that cannot be sent is refused here
        for index in range(workers):
            self._workers.append(self._start())
            self._idle.put(index)

    def submit(self, policy: Any, step: int = 0, seeds: Sequence[int] | None = None) -> None:
        """Evaluate ``policy`` as it is now. ``step`` labels the score."""
        if self._closed:
            raise UsageError("this evaluator is closed. Make a new one.")
        is_chance = is_random(policy)
        if not (
            callable(policy) or hasattr(policy, "predict") or isinstance(policy, Match) or is_chance
        ):
            raise UsageError(
                f"cannot evaluate a {type(policy).__name__}. Pass run.policy, canter.load(path), "
                "'random', or a function from an observation to an action."
            )
        if is_chance and not self._facing:
            policy = self._chance
        frozen, seeds = snapshot(policy), seeds or self.seeds
        if self._facing:
            frozen = Match(frozen, *self._facing)
        futures: list[Future[list[Episode]]] = []
        slots = BATCH_SLOTS if self._source.makes_batch() else SLOTS
        for part in np.array_split(range(len(seeds)), math.ceil(len(seeds) / slots)):
            own = [seeds[k] for k in part]
            request = Request(frozen, own, *self._settings, self._said, int(part[0]), seeds)
            if self._threads:
                futures.append(self._threads.submit(self._in_worker, request))
            else:
                futures.append(Future())
                futures[-1].set_result(self._scorer.play(request))
        self._pending.append((step, futures))

    def poll(self) -> list[Score]:
        """The scores that are ready. Never blocks."""
        scores = []
        while self._pending and all(future.done() for future in self._pending[0][1]):
            scores.append(self._take())
        return scores

    def wait(self) -> list[Score]:
        """All the scores that are outstanding."""
        return [self._take() for _ in range(len(self._pending))]

    def close(self) -> None:
        """Stop the workers. Scores that were not waited for are given up."""
        self._closed = True
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.close()
            self._threads.shutdown()
        self._scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _chance(self) -> Any:
        """A game has a random player of its own."""
        with EpisodeRunner(self._source.seen_by(RANDOM), 1) as probe:
            return RANDOM if probe.spec.game else Chance(probe.spec)

    def _start(self) -> Remote:
        return Remote(Scorer, self._source, self.info_keys, explain=_failed_in_worker)

    def _in_worker(self, request: Request) -> list[Episode]:
        index = self._idle.get()
        try:
            try:
                return self._ask(index, request)
            except ChildDied:
                if self._closed:
                    raise
                self._workers[index] = self._start()
                return self._ask(index, request)
        except (ChildDied, TimeoutError) as error:
            self._workers[index].close(grace=0)
            raise EnvError(
                f"an evaluation worker failed on the seeds {list(request.seeds)}: {error}. Use "
                "eval_workers=0 to see why, or raise worker_timeout if it is only slow."
            ) from None
        finally:
            self._idle.put(index)

    def _ask(self, index: int, request: Request) -> list[Episode]:
        self._workers[index].send(encode("play", request))
        return self._workers[index].receive(self._timeout)

    def _take(self) -> Score:
        step, futures = self._pending[0]
        episodes = tuple(episode for future in futures for episode in future.result())
        self._pending.popleft()
        score = Score(episodes, step, sum(episode.length for episode in episodes))
        if score.capped and "capped" not in self._said:
            self._said.add("capped")
            notice(
                f"{score.capped} of {len(episodes)} evaluation episodes did not end, and were cut "
                f"off at the cap of {self._settings[1]:,} steps. Give the env a time limit, or set "
                "the cap (eval_max_steps in train, max_steps in evaluate)."
            )
        return score


def _failed_in_worker(error: Exception) -> EnvError:
    return EnvError(f"evaluation failed in its worker: {first_line(error)}")


@keeping_open()
def evaluate(policy: Any, env: Any, episodes: int | None = None, **settings: Any) -> Score:
    """One score from an ``Evaluator`` with these settings, in an env that suits ``policy``."""
    valid, known = inspect.signature(Evaluator).parameters, set(settings.pop("_known_keys", ()))
    check_names("argument of evaluate:", settings, valid)
    making = [settings.pop(name, valid[name].default) for name in SOURCE_SETTINGS]
    source = as_source(env, *making).seen_by(policy).stacked_for(policy)
    with Evaluator(source, episodes, **settings) as evaluator:
        evaluator.submit(policy, policy.clock.step if isinstance(policy, _POLICIES) else 0)
        score = evaluator.wait()[0]
    InfoCheck(evaluator.info_keys, known).look((), score, [source], is_last=True)
    return score
