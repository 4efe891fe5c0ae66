"""Learned rewards, from objects, from a config's tables or from a flag's words."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from canter.core.errors import UsageError, unknown
from canter.core.names import import_name, resolve

REWARDS = {name.lower(): name for name in ("RND", "E3B", "GAIL", "AMP", "DIAYN")}


def as_rewards(given: Any) -> tuple[Any, ...]:
    """Among words, ``name=value`` is an option of the reward before it: ``gail data=demos e3b``."""
    found: list[Any] = []
    for part in given:
        if isinstance(part, str) and "=" in part and found and isinstance(found[-1], dict):
            name, value = (word.strip() for word in part.split("=", 1))
            found[-1][name.replace("-", "_")] = value
        elif isinstance(part, str | Mapping):
            found.append({"name": part} if isinstance(part, str) else dict(part))
        else:
            found.append(part)
    return tuple(_checked(_made(**x) if isinstance(x, dict) else x) for x in found)


def _made(name: str = "", **options: Any) -> Any:
    if ":" not in name and name.lower() not in REWARDS:
        raise unknown("reward", name, REWARDS)
    kind = resolve(name if ":" in name else f"canter:{REWARDS[name.lower()]}")
    return kind(**options) if _is_reward(kind) else kind


def _is_reward(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, resolve("canter.parts:Reward"))


def _checked(reward: Any) -> Any:
    if _is_reward(reward):
        raise UsageError(f"rewards holds a class. Pass {reward.__name__}().")
    if not _is_reward(type(reward)):
        raise UsageError(
            f"rewards holds {reward!r:.60}. Give canter.RND(), E3B, GAIL, AMP or DIAYN, or your "
            "own subclass of canter.parts.Reward."
        )
    if getattr(reward, "data", True) is None:
        name = type(reward).__name__
        raise UsageError(f"{name} needs demonstrations. Pass {name}(data), or data=PATH after it.")
    return reward


def reward_name(reward: Any) -> str | None:
    """What ``as_rewards`` finds its class under, if anything."""
    name = import_name(type(reward))
    module, _, own = (name or "").partition(":")
    return own.lower() if module.startswith("canter.") else name


def options_of(reward: Any) -> dict[str, Any]:
    return {item.name: getattr(reward, item.name) for item in dataclasses.fields(reward)}


def skills_in(rewards: Any) -> int:
    """How many skills the policy takes, or 0."""
    counts = [each.skills for each in rewards if isinstance(each, resolve("canter:DIAYN"))]
    if counts[1:]:
        raise UsageError("a policy takes one skill. Keep one DIAYN in rewards.")
    return sum(counts)
