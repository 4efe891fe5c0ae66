"""A run's envs and data, opened from its config."""

import fnmatch
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.config.config import Config
from canter.config.rewards import skills_in
from canter.core.entities import as_entities
from canter.core.errors import UsageError, notice
from canter.core.seeds import rank_seed
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.datasets.fitting import require_repeat
from canter.datasets.formats.folders import INDEX
from canter.engine.distributed.ranks import Ranks
from canter.envs import EnvSource, EpisodeRunner, make_envs
from canter.run.resources import own_cores
from canter.storage.migrations import data_answers
from canter.training.background.async_collector import AsyncCollector


def env_source(config: Config, env: Any, env_kwargs: Mapping[str, Any] | None = None) -> EnvSource:
    keys, score_by = config.step_keys, config.score_by
    if score_by not in ("return", *keys, *config.recorded_keys) and "*" not in keys:
        keys += (score_by,)  # a pattern matches it, and it needs a sum before it first occurs
    stack, repeat = config.frame_stack, config.action_repeat or 1
    source = EnvSource(env, env_kwargs, config.wrappers, stack, keys, repeat, config.entities)
    source.skills = skills_in(config.rewards)
    return source.sized(config.n_envs, is_asked=True) if config.n_envs else source


def open_envs(config: Config, source: EnvSource | None, ranks: Ranks) -> Any:
    seed = (
        rank_seed(config.seed, ranks.rank) if config.env_seeding == "independent" else config.seed
    )
    if config.env_seeding == "consecutive" and ranks.size > 1:
        if config.n_envs is None:
            raise UsageError("consecutive seeds run on from rank to rank, so they need n_envs.")
        seed += ranks.rank * config.n_envs
    crowded = config.workers == "auto" and own_cores(config) == 1
    return (AsyncCollector if config.overlap else make_envs)(
        source,
        config.n_envs,
        seed=seed,
        workers=0 if crowded else config.workers,
        env_seeding=config.env_seeding,
        info_keys=config.recorded_keys,
        worker_timeout=config.worker_timeout,
        steps=config.steps,
        _default_n_envs=config.algorithm.needs.n_envs,
    )


def evaluation_source(config: Config, source: EnvSource | None) -> EnvSource | None:
    """Call it once training's envs are open, which shows whether there can be more."""
    if config.eval_episodes == 0:
        return None
    if config.eval_env is not None:
        own = env_source(config, config.eval_env)
        return own if source is None else own.apart_from(source)
    if source is None or config.algorithm.needs.offline:
        return source
    if source.repeatable or source.loans.is_simulation:
        return source
    why = "is a real system" if source.loans.is_marked else "cannot be made a second time"
    notice(
        f"{source.name} {why}, so this run is not evaluated. Pass eval_env, or afterwards call "
        "canter.evaluate."
    )
    return None


def say_evaluation_borrows(name: str) -> None:
    notice(
        f"there can be only one {name}, so evaluations borrow it, and training's episodes "
        "begin anew after each, unless it has a state_dict(). eval_every=0 leaves only the last."
    )


def with_entities_of_data(config: Config) -> Config:
    """Only a dataset of Canter's own can name any."""
    data = config.data
    if isinstance(data, str | os.PathLike) and Path(data, INDEX).expanduser().is_file():
        data = Dataset.load(data)
    if config.entities or not isinstance(data, Dataset):
        return config
    named = dict.fromkeys(each for spec in data.spec.agent_specs for each in spec.entities)
    return config.replace(entities=tuple(named))


def open_dataset(config: Config, spec: EnvSpec | None, version: int, **options: Any) -> Dataset:
    given = config.data
    if config.limits and config.algorithm.needs.takes_data:
        options["step_keys"] = [*config.limits]
    data = given if isinstance(given, Dataset) else Dataset.load(given, **options)
    if spec is None:
        is_stacked = any(leaf.frames > 1 for x in data.spec.agent_specs for leaf in x.obs.leaves)
        data = data if is_stacked or config.frame_stack == 1 else data.stacked(config.frame_stack)
        require_repeat(data, config.action_repeat or data.spec.action_repeat)
        if config.entities:
            data = data.for_spec(data.spec.with_entities(as_entities(config.entities)))
    elif data.spec.game or not spec.game:  # one agent's data is fitted to each learner of a game
        data = data.for_spec(spec)
    for key in config.step_keys if spec is None else ():
        if not fnmatch.filter(data.extras, key):
            raise UsageError(f"the data has no step key {key!r}. Record it, or load it, with that.")
    answers = data_answers(version, data.doubts)
    if answers.keys() - options.keys() and not isinstance(given, Dataset):
        return open_dataset(config, spec, version, **(options | answers))
    return data


def spec_of(source: EnvSource | None) -> EnvSpec | None:
    if source is None:
        return None
    with EpisodeRunner(source, 1) as runner:
        return runner.spec
