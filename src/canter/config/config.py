"""Everything that defines a run. Loads without PyTorch."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from canter.config.auto import Auto, options_of
from canter.config.players import is_algorithm, with_algorithms
from canter.config.presets import run_defaults, tuned
from canter.config.registry import AUTO, check_algorithm, taught
from canter.config.rewards import as_rewards, skills_in
from canter.config.trainer_settings import TrainerSettings, default_intervals
from canter.core.errors import UsageError
from canter.core.options import Option, check_names, declared, options

Backend = Literal["auto", "eager", "traced", "inductor"]
DEFAULT_STEPS = 100_000


@options
class Config(TrainerSettings):
    eval_episodes: Annotated[
        int | None,
        Option(
            "Episodes in each evaluation; 0 for none. By default 10, or a lone simulator's rows.",
            low=0,
            high=10**6,
        ),
    ] = None  # type: ignore[assignment]
    algorithm: Annotated[Any, Option("auto, a name, module:Class, or an algorithm object.")] = None
    env: Annotated[Any, Option("A Gymnasium id, module:callable, a factory or an env.")] = None
    env_kwargs: Annotated[dict[str, Any] | None, Option("Arguments for making the env.")] = None
    wrappers: Annotated[
        tuple[Any, ...], Option("Functions that wrap each env, or names: module:Name(key=value).")
    ] = ()
    frame_stack: Annotated[
        int, Option("How many of the latest observations the policy sees.", low=1, high=1000)
    ] = 1
    action_repeat: Annotated[
        int | None,
        Option(
            "Env steps for which each action is held. By default 1, or init's.", low=1, high=100
        ),
    ] = None
    step_keys: Annotated[
        tuple[str, ...],
        Option("Numbers in each step's info to keep and sum. / reaches into dicts, * matches."),
    ] = ()
    entities: Annotated[
        tuple[Any, ...],
        Option("Tables of like things in the observation: KEY [present=KEY] [picked_by=ACTION]."),
    ] = ()
    seed: Annotated[int, Option("The one seed of the run.", low=0, high=2**63 - 1)] = 0
    n_envs: Annotated[
        int | None, Option("Envs stepped together. By default 8 on-policy, otherwise 1.", low=1)
    ] = None
    workers: Annotated[
        Literal["auto"] | int,
        Option("Processes that step the envs. Never changes a result.", low=0),
    ] = "auto"
    env_seeding: Annotated[
        Literal["independent", "consecutive", "repeat"], Option("How training episodes are seeded.")
    ] = "independent"
    policies: Annotated[
        Literal["shared", "team", "separate"] | dict[str, Any],
        Option("In a game, which agents share a policy; or AGENTS=PLAYER, for those that differ."),
    ] = "shared"
    agent_id: Annotated[
        bool, Option("In a game, tell a policy that agents share which of them it plays.")
    ] = False
    self_play: Annotated[bool, Option("In a game, also play against past snapshots.")] = False
    snapshot_every: Annotated[
        int, Option("Steps between self-play's snapshots.", low=1, needs="self_play")
    ] = 5000
    snapshot_share: Annotated[
        float,
        Option(
            "Share of self-play's episodes that are against a snapshot.",
            low=0,
            high=1,
            needs="self_play",
        ),
    ] = 0.5
    keep_snapshots: Annotated[
        int, Option("How many snapshots self-play keeps.", low=1, high=1000, needs="self_play")
    ] = 8
    data: Annotated[
        Any, Option("A Dataset, DataFrame, path or Minari id: to learn offline, or beside an env.")
    ] = None
    data_share: Annotated[
        float,
        Option(
            "Off-policy, data's share of each batch. With 0 it only starts the replay off.",
            low=0,
            high=0.99,
            needs="data",
        ),
    ] = 0.5
    holdout: Annotated[
        float | None,
        Option(
            "Offline, the share of data kept for a held-out loss. With no env, 0.1.",
            low=0,
            high=0.9,
        ),
    ] = None
    init: Annotated[Any, Option("A run, run folder or policy to start from.")] = None
    critic_warm_up: Annotated[
        int | None,
        Option("Steps in which only critics learn. By default, some if init brings none.", low=0),
    ] = None
    teacher: Annotated[
        Any, Option("A policy, run, path or function that labels the states that are visited.")
    ] = None
    imitation: Annotated[
        float, Option("The first weight of copying init, a teacher, or on-policy, data.", low=0)
    ] = 1.0
    imitation_steps: Annotated[
        int | None,
        Option("Steps in which that fades to a thousandth, and ends. By default, all.", low=1),
    ] = None
    rewards: Annotated[
        tuple[Any, ...],
        Option(
            "Learned rewards: rnd, e3b, gail, amp, diayn or module:Class, each with OPTION=VALUE."
        ),
    ] = ()
    env_reward: Annotated[
        float, Option("The weight of the env's own reward in training.", low=0)
    ] = 1.0
    device: Annotated[str, Option("auto, cpu or cuda.")] = "auto"
    compile: Annotated[
        bool | Backend, Option("auto goes by the run's length; false is plain eager PyTorch.")
    ] = "auto"
    precision: Annotated[
        Literal["float32", "tf32", "bf16"], Option("The networks' arithmetic inside updates.")
    ] = "float32"
    overlap: Annotated[
        bool, Option("Collect the next round in another process, while this one updates.")
    ] = False
    threads: Annotated[
        int | None, Option("PyTorch threads. By default, chosen from the networks' size.", low=1)
    ] = None
    label: Annotated[str | None, Option("The run's group in reports.")] = None
    env_label: Annotated[str | None, Option("The env's name in reports, if not its own.")] = None
    chosen_by_auto: Annotated[tuple[str, ...], Option("What auto chose, in a stored config.")] = ()

    def replace(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, **changes)

    def trainer_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in declared(TrainerSettings)}


def make_config(
    algorithm: Any, env: Any, settings: Mapping[str, Any], changes: Mapping[str, Any] | None = None
) -> Config:
    """A name takes the env's preset, with ``changes``. An object is used as given."""
    settings = dict(settings)
    if isinstance(algorithm, str) or changes is not None:
        given = {name: value for name, value in settings.items() if value is not None}
        settings = {**settings, **run_defaults(algorithm, env, given.get("steps")), **given}
        algorithm = tuned(algorithm, env, **(changes or {}))
    elif not isinstance(algorithm, Auto) and isinstance(check_algorithm(algorithm), type):
        raise UsageError(f"the algorithm is a class. Pass {algorithm.__name__}().")
    _refuse_options(settings, algorithm)
    check_names("argument of train:", settings, [*declared(Config), "out", "if_exists"])
    if type(settings.get("device")).__module__ == "torch":
        settings["device"] = str(settings["device"])
    config = Config(algorithm=algorithm, env=env, **settings)
    summed = tuple(dict.fromkeys((*config.step_keys, *(config.limits or ()))))
    config = config.replace(rewards=as_rewards(config.rewards), step_keys=summed)
    config = config if isinstance(algorithm, Auto) else completed(config)
    steps = config.steps or DEFAULT_STEPS
    # Fixed now, so that a larger budget on resume leaves the intervals as they were.
    unset = {k: x for k, x in default_intervals(steps).items() if getattr(config, k) is None}
    return config.replace(steps=steps, **unset)


def _refuse_options(settings: Iterable[str], algorithm: Any) -> None:
    is_auto, kind = isinstance(algorithm, Auto), type(algorithm)
    for name in settings:
        if name not in declared(Config) and name in options_of(AUTO if is_auto else kind):
            way = f"{kind.__name__}({name}=...), or preset(name, env, {name}=...)"
            way = f"canter.preset('auto', {name}=...)" if is_auto else way
            raise UsageError(f"{name} is an option of the algorithm, not of train. Pass {way}.")


def completed(config: Config) -> Config:
    """With what follows from its algorithm, once that is known."""
    config = config.replace(policies=with_algorithms(config.policies, config.algorithm, config.env))
    if config.teacher is not None:
        config = config.replace(algorithm=taught(config.algorithm))
    _check_inputs(config)
    _check_signals(config)
    return config


def all_algorithms(config: Config) -> list[Any]:
    """The run's own, and then those that ``policies`` names."""
    named = config.policies.values() if isinstance(config.policies, Mapping) else ()
    return [config.algorithm, *filter(is_algorithm, named)]


def _check_inputs(config: Config) -> None:
    name, offline = type(config.algorithm).__name__, config.algorithm.needs.offline
    if offline and config.data is None:
        taught = " Or pass a teacher, to run DAgger." * (name == "BC")
        raise UsageError(
            f"{name} learns offline. Pass data: a Dataset, a path or a Minari id.{taught}"
        )
    if offline and config.overlap:
        raise UsageError(f"{name} collects nothing, so it has nothing to overlap. Leave that out.")
    if not offline and config.holdout:
        raise UsageError(f"holdout is for offline algorithms, and {name} is not one. Leave it out.")
    if not offline and config.env is None:
        raise UsageError(f"{name} needs an env: an id such as 'CartPole-v1', or a factory.")


def signals_in(config: Config) -> list[str]:
    """The settings that give the learner more to learn from than the env's reward and a replay."""
    is_cloned = config.data is not None and not any(
        x.needs.takes_data for x in all_algorithms(config)
    )
    given = {
        "data": is_cloned,
        "teacher": config.teacher is not None,
        "env_reward": config.env_reward != 1,
    }
    given |= {name: bool(getattr(config, name)) for name in ("rewards", "limits", "critic_warm_up")}
    return [name for name, is_given in given.items() if is_given]


def _check_signals(config: Config) -> None:
    name, given = type(config.algorithm).__name__, signals_in(config)
    learns_values = config.algorithm.needs.transitions and not config.algorithm.needs.offline
    if unsuited := [x for x in given if not learns_values and x != "teacher"]:
        raise UsageError(
            f"{unsuited[0]} is for algorithms that learn from an env's rewards, and {name} does "
            "not. Use PPO or SAC, with init= to start from a clone."
        )
    if "teacher" in given and config.algorithm.needs.offline:
        raise UsageError(f"{name} visits no states for a teacher to label. Use BC, PPO or SAC.")
    if not config.algorithm.needs.imitates and (copied := {"teacher", "data"} & {*given}):
        raise UsageError(
            f"{name} has no loss to add {min(copied)} to. Use PPO, or clone and pass init."
        )
    has_data = config.data is not None or any(hasattr(x, "data") for x in config.rewards)
    if skills_in(config.rewards) and (has_data or config.frame_stack > 1):
        raise UsageError(
            "DIAYN adds a skill to each observation, which "
            + (
                "no demonstration has. Leave those out."
                if has_data
                else "cannot be stacked. Use memory=."
            )
        )
    if (config.critic_warm_up or 0) >= (config.steps or DEFAULT_STEPS):
        raise UsageError("critic_warm_up takes all the steps, so no policy would learn. Lower it.")
    if not config.env_reward and not config.rewards:
        raise UsageError("with env_reward=0 there is nothing to learn from. Add rewards=.")
    if config.critic_warm_up and config.init is None:
        raise UsageError(
            "critic_warm_up holds the policy that init gives. Pass init, or leave it out."
        )
