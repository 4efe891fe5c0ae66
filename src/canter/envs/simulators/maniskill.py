"""A ManiSkill task: one batch on a GPU, and otherwise single envs, which workers can share out."""

import functools
import importlib
import sys
from typing import Any

import gymnasium as gym

from canter.core.errors import UsageError, unknown
from canter.envs import registry

_UNRENDERED = (None, "none", "state", "state_dict")


def make(module: str, name: str, /, *, num_envs: int = 1, **settings: Any) -> Any:
    importlib.import_module("mani_skill.envs")
    registry.import_registrar(module or "mani_skill", name)
    if name not in gym.registry:
        raise unknown("ManiSkill task", name, gym.registry)
    if settings.get("obs_mode") in _UNRENDERED and settings.get("render_mode") is None:
        settings = {"render_backend": "none", **settings}
        _do_without_materials()
    elif not _can_draw():
        raise UsageError(
            "ManiSkill draws images only on a GPU, and SAPIEN finds none. Use obs_mode='state', "
            "and no video."
        )
    backend = settings.pop("sim_backend", "auto")
    if backend == "auto":
        backend = "physx_cuda" if sys.modules["torch"].cuda.is_available() else "physx_cpu"
    if "cpu" not in backend:
        return gym.make(name, num_envs=num_envs, sim_backend=backend, **settings)
    single = importlib.import_module("mani_skill.utils.wrappers.gymnasium").CPUGymWrapper
    return _WithSuccess(single(gym.make(name, sim_backend=backend, **settings)))


class _WithSuccess(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, with_success(info)


def with_success(info: dict[str, Any]) -> dict[str, Any]:
    """Its ``success`` under Gymnasium's name too."""
    return {"is_success": info["success"], **info} if "success" in info else info


class _Unseen:
    """A material or a texture that nothing will draw."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        vars(self).update({"base_color": [1.0] * 4, **settings})

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("set_"):
            raise AttributeError(name)
        return lambda *_: None


@functools.cache
def _can_draw() -> bool:
    try:
        sys.modules["sapien"].render.RenderMaterial()
    except RuntimeError:
        return False
    return True


@functools.cache
def _do_without_materials() -> None:
    """With no GPU, SAPIEN refuses to make a material, which a task does even if it draws none."""
    if _can_draw():
        return
    render = sys.modules["sapien"].render
    kinds = {name: getattr(render, name) for name in ("RenderMaterial", "RenderTexture2D")}
    for name, module in list(sys.modules.items()):
        for kind in kinds if name.startswith(("sapien", "mani_skill")) else ():
            if vars(module).get(kind) is kinds[kind]:
                setattr(module, kind, _Unseen)
