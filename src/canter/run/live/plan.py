"""From the arguments of ``LiveAgent`` to the config of a run with no env."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from canter.config.config import Config, completed, make_config
from canter.config.rewards import skills_in
from canter.config.stored_defaults import stored_table
from canter.core.entities import as_entities
from canter.core.errors import UsageError, unknown
from canter.core.gym_spaces import bounds, to_space
from canter.core.options import declared
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.run.auto import decide
from canter.run.resume import Path
from canter.tracking import RunFolder

Masks = bool | Literal["dependent"]

_NO_ENV = "since it makes and steps no env"
_ONE_AGENT = "which is for games. Give each agent a key of its own"
_REFUSED = {
    **dict.fromkeys(("env", "env_kwargs", "wrappers", "workers", "env_seeding"), _NO_ENV),
    **dict.fromkeys(("policies", "agent_id", "self_play", "eval_opponent"), _ONE_AGENT),
    **dict.fromkeys(("snapshot_every", "snapshot_share", "keep_snapshots"), _ONE_AGENT),
    "n_envs": f"{_NO_ENV}. For several streams, pass key= to act and observe",
    "action_repeat": f"{_NO_ENV}. Hold each action yourself, and observe the sum of its rewards",
    "overlap": f"{_NO_ENV}. Pass background=True",
    "info_keys": "which a rare key would end the run for. Name them in step_keys",
}
_NEUTRAL = {"n_envs": 1, "action_repeat": 1, "workers": 0}


@dataclass(frozen=True)
class Plan:
    config: Config
    obs: Space
    action: Space
    masks: Masks
    out: Path | None
    if_exists: str
    background: bool


def make_plan(
    algorithm: Any,
    spaces: tuple[Any, Any],
    masks: Masks,
    out: Path | None,
    if_exists: str,
    background: bool,
    settings: Mapping[str, Any],
) -> Plan:
    if masks not in (True, False, "dependent"):
        raise unknown("masks", masks, ("True", "False", "dependent"))
    if background not in (True, False):
        raise UsageError(f"background is True or False, not {background!r:.40}.")
    obs = to_space(spaces[0], "observation_space", pads=True)
    action = to_space(spaces[1], "action_space")
    _refuse_settings(settings)
    given = {"progress": False, **{k: x for k, x in settings.items() if k not in _REFUSED}}
    shown = EnvSpec(obs, action).with_entities(as_entities(settings.get("entities", ()))).obs
    try:
        config = make_config(algorithm, partial(_Spaces, spaces, shown), {**given, "n_envs": 1})
    except UsageError as error:
        raise UsageError(str(error).replace(" of train", " of LiveAgent")) from None
    folder = RunFolder(out) if out is not None and if_exists == "resume" else None
    earlier = stored_table(folder) if folder and folder.config.is_file() else None
    # With data alone, auto would choose to learn offline.
    decided = decide(config.replace(data=None), earlier).replace(data=config.data)
    config = completed(decided).replace(env=None)
    _refuse_config(config)
    return Plan(config, obs, action, masks, out, if_exists, bool(background))


def _refuse_settings(settings: Mapping[str, Any]) -> None:
    for name in settings.keys() & _REFUSED.keys():
        usual = declared(Config)[name].default
        if settings[name] not in (usual, _NEUTRAL.get(name, usual)):
            raise UsageError(f"a live agent takes no {name}, {_REFUSED[name]}.")
    for name, value in settings.items() if settings.get("eval_env") is None else ():
        is_of_evaluation = name.startswith("eval_") or name in ("stop_at", "score_by")
        if is_of_evaluation and name in declared(Config) and value not in (None, 0):
            raise UsageError(
                f"{name} needs evaluations, and a live agent takes no step for those. Leave it "
                "out, or pass a simulator as eval_env."
            )


def _refuse_config(config: Config) -> None:
    name, needs = type(config.algorithm).__name__, config.algorithm.needs
    if needs.offline or needs.view != "own":
        what = "learns offline" if needs.offline else "is for games"
        raise UsageError(f"{name} {what}, so it cannot be a live agent. Use SAC, DQN or PPO.")
    if skills_in(config.rewards):
        raise UsageError("DIAYN adds a skill to an env, and a live agent has none. Use train.")
    if config.teacher is not None and config.frame_stack > 1:
        raise UsageError("a live agent takes a teacher or frame_stack, not both. Use memory=.")
    if vars(config.algorithm).get("hindsight") and (
        not config.eval_env or config.eval_episodes == 0
    ):
        raise UsageError("hindsight needs an env's compute_reward. Pass such an env as eval_env.")


class _Spaces(gym.Env[Any, Any]):
    """For ``auto`` to look over: an env with these spaces, in which nothing ever happens."""

    def __init__(self, spaces: tuple[Any, Any], obs: Space) -> None:
        self.observation_space, self.action_space = spaces
        ones = [np.clip(np.ones(x.shape, x.dtype), *bounds(x)) for x in obs.leaves]
        self._obs = obs.as_given(ones)  # with which any mask in it allows all

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self._obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._obs, 0.0, False, False, {}
