"""The engine of a graph that has a ``TorchEnv`` in it."""

from collections.abc import Callable
from typing import Any

import torch

from canter.core.errors import CanterError, first_line
from canter.engine import Engine
from canter.engine.distributed.ranks import Ranks
from canter.engine.step_kinds import Procedure
from canter.engine.steps import Variant
from canter.envs.faults import Fault
from canter.envs.tensor.dynamics import Dynamics


class _EnvProcedure(Procedure):
    """Its function must change nothing until the env's methods have all returned."""

    def __call__(self, times: int = 1, /, **keywords: Any) -> None:
        try:
            Procedure.__call__(self, times)
        except (Fault, CanterError):
            raise
        except Exception as error:
            if self.backend == "inductor":  # whose step has gone on, so it is no EnvError to save
                raise CanterError(
                    f"{self.name} failed ({first_line(error)}). Look for a table that is read "
                    "past its end, as at an episode's last step. To see the line, run it with "
                    "compile=False."
                ) from error
            with torch.no_grad():
                self.function()  # the code itself says where, as a graph cannot
            raise

    def _capture(self, variant: Variant) -> None:
        super()._capture(variant)
        # The env's code never runs beside its graph, so only a callback can change what it read.
        variant.has_users_code = False


class EnvEngine(Engine):
    """Training and each evaluation have one, and only the first says why the env runs eagerly."""

    def __init__(self, dynamics: Dynamics, backend: str = "traced", seed: int = 0) -> None:
        super().__init__(seed, device=dynamics.device, compile=backend, _ranks=Ranks())
        self._dynamics = dynamics
        self.eager_reason: str | None = None

    def procedure(self, function: Callable[..., Any]) -> Procedure:
        made = _EnvProcedure(self, self._dynamics.watched(function))
        made.name = self._dynamics.source.name
        return made

    def say_eager(self, name: str, reason: str) -> None:
        self.eager_reason, said = reason, self._dynamics.source.said
        if not said & {reason, "*"}:
            said.add(reason)
            super().say_eager(name, reason)
