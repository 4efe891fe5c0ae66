"""The engine of a graph that has a ``TorchEnv`` in it."""

from collections.abc import Callable

from canter.engine import Engine
from canter.engine.distributed.ranks import Ranks
from canter.engine.step_kinds import Procedure
from canter.envs.tensor.dynamics import Dynamics


class EnvEngine(Engine):
    """Training and each evaluation have one, and only the first says why the env runs eagerly."""

    def __init__(self, dynamics: Dynamics, backend: str = "traced", seed: int = 0) -> None:
        super().__init__(seed, device=dynamics.device, compile=backend, _ranks=Ranks())
        self._dynamics = dynamics
        self.eager_reason: str | None = None

    def procedure(self, function: Callable[..., None]) -> Procedure:
        made = super().procedure(self._dynamics.watched(function))
        made.name = self._dynamics.source.name
        return made

    def say_eager(self, name: str, reason: str) -> None:
        self.eager_reason, said = reason, self._dynamics.source.said
        if not said & {reason, "*"}:
            said.add(reason)
            super().say_eager(name, reason)
