"""``"auto"``: look the env or the data over, and put what the table gives into the config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from canter.config.auto import FOLLOWS, LONG_EPISODE, Auto, Choice, Problem, choices
from canter.config.config import Config, completed
from canter.config.registry import algorithm_class
from canter.config.writing import written
from canter.core.errors import UsageError, notice
from canter.core.options import declared
from canter.envs import EpisodeRunner
from canter.envs.episodes.reference import play_reference
from canter.envs.kinds import is_batchable
from canter.run.inputs import env_source, open_dataset, spec_of
from canter.run.warm_start import fitted_to_init
from canter.storage.migrations import CONFIG_VERSION
from canter.usercode.generators import own_generators

EPISODES = 3
"""Random ones, from which the episodes' length is taken."""


def decide(config: Config, earlier: Mapping[str, Any] | None = None) -> Config:
    """``config`` with a real algorithm. ``earlier`` is the table of a run that it goes on with.

    That run's choice stands, so that a larger budget or a later release changes nothing.
    """
    if not isinstance(config.algorithm, Auto):
        return config
    given = config.algorithm.given
    if earlier and earlier.get("chosen_by_auto"):
        return _with(config, _as_chosen(earlier), given)
    is_tuning = config.init is not None and config.env is not None
    goes_online = is_tuning or config.teacher is not None or config.rewards or config.limits
    problem = _online(config) if config.data is None or goes_online else _offline(config)
    problem = replace(problem, has_init=config.init is not None)
    every, refusals = list(choices(problem)), list[UsageError]()
    for choice in every:
        if not _lacking(choice, given):
            try:
                config = fitted_to_init(_with(config, choice, given))
            except UsageError as error:
                refusals.append(error)
            else:
                notice(_line(config, problem, every[0].algorithm, _lacking(every[0], given)))
                return config
    if refusals:
        raise refusals[0]
    offline = ", offline" if problem.logged else ""
    raise UsageError(
        f"auto chose {every[0].algorithm.upper()} for {problem}{offline}. "
        f"It has no option {_lacking(every[0], given)[0]}: leave that out of the flags, the config "
        "or the preset, or name an algorithm that has it."
    )


def _lacking(choice: Choice, given: Mapping[str, Any]) -> list[str]:
    return [name for name in given if name not in declared(algorithm_class(choice.algorithm))]


def _as_chosen(table: Mapping[str, Any]) -> Choice:
    names, options = table["chosen_by_auto"], table["algorithm"]
    n_envs = table["n_envs"] if "n_envs" in names else None
    return Choice(options["name"], {k: options[k] for k in names if k in options}, n_envs)


def _with(config: Config, choice: Choice, given: Mapping[str, Any]) -> Config:
    options = {k: x for k, x in choice.options.items() if not {k, FOLLOWS.get(k)} & given.keys()}
    chosen = ["algorithm", *options]
    if config.n_envs is None and choice.n_envs:
        config, chosen = config.replace(n_envs=choice.n_envs), [*chosen, "n_envs"]
    algorithm = algorithm_class(choice.algorithm)(**options, **given)
    return completed(config.replace(algorithm=algorithm, chosen_by_auto=chosen))


def _online(config: Config) -> Problem:
    if config.env is None:
        raise UsageError("auto needs an env, such as 'CartPole-v1' or a factory, or else data.")
    source = env_source(config, config.env, config.env_kwargs)
    source.with_state = False
    with EpisodeRunner(source, 1) as runner, own_generators("rehearsals"):
        envs, length = runner.envs, None
        if source.repeatable and not runner.spec.game:  # a real system takes no step unasked
            length = _episode_length(envs)
        is_batch = envs.is_vector and not is_batchable(envs.env(0)) and not source.takes_any_size
        own_size = source.fixed_n_envs or (runner.spec.n_envs if is_batch else None)
    return Problem(runner.spec, config.steps or 0, length, config.n_envs or own_size)


def _episode_length(envs: Any) -> int | None:
    """Where chance ends an episode, as a fall does, a good policy's may well be longer."""
    traces = [play_reference(envs, 0, number, LONG_EPISODE) for number in range(EPISODES)]
    longest = max(trace.length for trace in traces)
    is_limit = any(trace.end == "truncated" and trace.length == longest for trace in traces)
    is_fixed = all((trace.end, trace.length) == ("terminated", longest) for trace in traces)
    return longest if longest < LONG_EPISODE and (is_limit or is_fixed) else None


def _offline(config: Config) -> Problem:
    env = config.env if config.eval_env is None else config.eval_env
    kwargs = config.env_kwargs if config.eval_env is None else None
    shown = None if env is None else spec_of(env_source(config, env, kwargs))
    data = open_dataset(config, shown, CONFIG_VERSION)
    spec = shown if shown and shown.game else data.spec
    return Problem(spec, config.steps or 0, logged="actions" if data.reward is None else "rewards")


def _line(config: Config, problem: Problem, first: str, lacking: list[str]) -> str:
    """What differs from the algorithm's defaults, and γ and ``n_envs`` in any case."""
    algorithm, fields = config.algorithm, declared(type(config.algorithm))
    values = {**vars(algorithm), "n_envs": config.n_envs}
    listed = [
        f"{name}={written(name, values[name])}".replace(" ", "")
        for name in config.chosen_by_auto[1:]
        if name in ("gamma", "n_envs") or values[name] != fields[name].default
    ]
    line = f"auto chose {type(algorithm).__name__} for {problem}"
    line += f", since {first.upper()} has no {lacking[0]}" if lacking else ""
    return f"{line}: {' '.join(listed)}" if listed else f"{line}."
