"""From a run's settings to what its learner learns from beside the env's reward."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from canter.config.config import Config, signals_in
from canter.core.errors import UsageError
from canter.core.protocols import SIGNALS
from canter.core.specs import RANDOM, SELF, EnvSpec
from canter.envs import EpisodeRunner
from canter.evaluation.episodes import Request, play
from canter.evaluation.evaluator import snapshot
from canter.policies.rules import reset_of
from canter.run.inputs import env_source, open_dataset, spec_of
from canter.run.players import open_player
from canter.signals.signals import Plan, Signals
from canter.storage.migrations import CONFIG_VERSION

COST_TRIAL_STEPS = 1000


def with_imitation(config: Config) -> Config:
    """Fixed at the start, so that a larger budget on resume does not bring it back."""
    if config.imitation_steps is None and _adds_imitation(config):
        return config.replace(imitation_steps=config.steps)
    return config


def _adds_imitation(config: Config) -> bool:
    has_model = {"teacher", "data", "critic_warm_up"} & {*signals_in(config)}
    return (
        bool(has_model) and config.algorithm.needs.imitates and config.algorithm.needs.transitions
    )


def refuse_for_games(config: Config) -> None:
    for name in signals_in(config):
        if name == "data":
            raise UsageError(
                "in a game, only a replay takes data. Clone the data with BC, and pass init."
            )
        if name != "critic_warm_up":  # which one agent's init brings by default
            raise UsageError(f"in a game, {name} is not supported. Leave it out.")


def add_signals(config: Config, learner: Any, spec: EnvSpec) -> None:
    if not (given := signals_in(config)):
        return
    if not hasattr(learner, "normalization"):
        raise UsageError(f"{given[0]} needs a learner with a normalization. Give yours one.")
    plan = Plan(
        rewards=[_with_data(each, spec) for each in config.rewards],
        env_reward=config.env_reward,
        limits=config.limits or {},
        teacher=_teacher(config.teacher),
        as_given=_as_given(config, spec),
        demonstrations=open_dataset(config, spec, CONFIG_VERSION) if "data" in given else None,
        imitation=config.imitation,
        imitation_steps=config.imitation_steps if _adds_imitation(config) else None,
        critic_warm_up=config.critic_warm_up or 0,
    )
    learner.engine.extend(SIGNALS, partial(Signals, plan, learner))
    learner.engine.lends_numpy |= not (plan.teacher is None or hasattr(plan.teacher, "clock"))


def _as_given(config: Config, spec: EnvSpec) -> EnvSpec:
    if config.teacher is None or (config.frame_stack == 1 and not spec.skills):
        return spec
    plain = config.replace(frame_stack=1, rewards=())
    return spec_of(env_source(plain, plain.env, plain.env_kwargs)) or spec


def require_costs(config: Config, policy: Any, runner: EpisodeRunner) -> None:
    """An env that evaluates, and never gives a limit's key, would be within it at any cost."""
    if config.limits and config.eval_env is not None:
        (episode,) = play(runner, Request(snapshot(policy), [0], False, COST_TRIAL_STEPS))
        for key in config.limits.keys() - episode.summed:
            raise UsageError(f"eval_env gave no {key!r} for its limit. Give that in every info.")


def _teacher(given: Any) -> Any:
    if given is None:
        return None
    is_path = isinstance(given, str | os.PathLike) and ":" not in str(given)
    if is_path and given not in (RANDOM, SELF) and not os.path.exists(given):
        raise UsageError(
            f"teacher is {str(given)!r}, which does not exist. Give a run folder, a policy file or "
            "module:function. If a run's teacher has moved, resume it with teacher= or --teacher."
        )
    teacher = open_player(given, "teacher")
    if isinstance(teacher, str) or hasattr(teacher, "roles"):
        raise UsageError(f"teacher is {given!r:.60}. Give one agent's policy, or a function.")
    if reset_of(teacher):
        raise UsageError(
            "the teacher has a reset(), so it keeps state, but it would label the steps of several "
            "episodes in turn. Put that state into the observation, or learn from its episodes: "
            "data=canter.record(teacher, env)."
        )
    return teacher


def _with_data(reward: Any, spec: EnvSpec) -> Any:
    if (given := getattr(reward, "data", None)) is None:
        return reward
    try:
        return replace(reward, data=reward.demonstrations(given, spec))
    except UsageError as error:
        raise UsageError(f"for {type(reward).__name__}, {error}") from None
