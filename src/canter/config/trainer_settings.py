"""What every trainer takes. Loads without PyTorch."""

import math
from fnmatch import fnmatchcase
from typing import Annotated, Any

from canter.core.errors import UsageError
from canter.core.launch import WORKER_TIMEOUT
from canter.core.options import Declared, Option, options

EVAL_EPISODES = 10
MAX_STEPS = 27_000
"""The default cap on an evaluation episode: Atari's 30 minutes, the longest standard limit."""

Count = int | None


def default_intervals(budget: int) -> dict[str, int]:
    return {"eval_every": math.ceil(budget / 10), "log_every": math.ceil(budget / 100)}


def _limit(key: str, given: Any) -> float:
    if any(sign in str(key) for sign in "*?["):
        raise UsageError(f"the limit on {key!r} is on a pattern. Name one step key in full.")
    return Declared(f"the limit on {key!r}", float, Option(""), None).convert(given)


@options
class TrainerSettings:
    steps: Annotated[Count, Option("The budget: env steps, or updates offline.", low=1)] = None
    eval_env: Annotated[Any, Option("The env to evaluate in, if not the training one.")] = None
    eval_every: Annotated[
        Count,
        Option("Steps between evaluations; 0 for none. By default, a tenth of the budget.", low=0),
    ] = None
    eval_episodes: Annotated[
        int,
        Option("Episodes in each evaluation; 0 turns the final one off too.", low=0, high=10**6),
    ] = EVAL_EPISODES
    eval_seeds: Annotated[
        tuple[int, ...] | None, Option("Seeds to evaluate on, one episode each.", low=0)
    ] = None
    eval_workers: Annotated[int, Option("Processes that evaluate in the background.", low=0)] = 0
    eval_deterministic: Annotated[bool, Option("Evaluate greedily, not by sampling.")] = True
    eval_max_steps: Annotated[int, Option("Cap on an evaluation episode.", low=1)] = MAX_STEPS
    eval_transitions: Annotated[bool, Option("Keep each evaluation's steps in memory.")] = False
    eval_opponent: Annotated[
        Any,
        Option("In a game, whom to evaluate against, or self. Among rivals, random by default."),
    ] = None
    info_keys: Annotated[tuple[str, ...], Option("info entries to record at episode ends.")] = ()
    score_by: Annotated[str, Option("What picks the best policy: return, or an info key.")] = (
        "return"
    )
    limits: Annotated[
        dict[str, Any] | None, Option("Bounds on the mean episode sums of step keys: KEY=LIMIT.")
    ] = None
    stop_at: Annotated[float | None, Option("Stop once an evaluation reaches this score.")] = None
    log_every: Annotated[
        Count, Option("Steps between metric rows. By default, a hundredth of the budget.", low=1)
    ] = None
    checkpoint_every: Annotated[
        Count, Option("Steps between checkpoints; 0 for none. By default, about every 20 s.", low=0)
    ] = None
    accept_changes: Annotated[
        bool, Option("Go on with a folder's run though code, arguments or files have changed.")
    ] = False
    keep_checkpoints: Annotated[int, Option("How many checkpoints to keep.", low=1)] = 2
    worker_timeout: Annotated[float, Option("Seconds that a worker may hang.", above=0)] = (
        WORKER_TIMEOUT
    )
    loggers: Annotated[tuple[Any, ...], Option("tensorboard, wandb or logger objects.")] = ()
    callbacks: Annotated[tuple[Any, ...], Option("Callback objects, or import names.")] = ()
    progress: Annotated[bool, Option("Show progress on standard error.")] = True

    def __post_init__(self) -> None:
        if self.limits:
            limits = {str(key): _limit(key, x) for key, x in self.limits.items()}
            object.__setattr__(self, "limits", limits)
        seeds = self.eval_seeds
        if seeds is not None and (not seeds or len(set(seeds)) < len(seeds)):
            raise UsageError("eval_seeds must hold at least one seed, and each only once.")
        if self.stop_at is not None and 0 in (self.eval_every, self.eval_episodes):
            raise UsageError(
                "stop_at needs periodic evaluation. Set eval_every and eval_episodes above 0."
            )

    @property
    def recorded_keys(self) -> tuple[str, ...]:
        """``info_keys``, and the one that scores go by, unless that is the sum of a step key."""
        summed = getattr(self, "step_keys", ()) or getattr(self.eval_env, "step_keys", ())
        is_sum = any(fnmatchcase(self.score_by, key) for key in ("return", *summed))
        extra = () if is_sum else (self.score_by,)
        return tuple(dict.fromkeys((*self.info_keys, *extra)))
