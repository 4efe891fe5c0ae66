"""One term of the reward that is learned from: a model, its training, and its scale."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.actions import ActionLayout
from canter.core.batches import Batch, Draw, each_array
from canter.core.errors import UsageError
from canter.engine import Engine
from canter.engine.step_kinds import SideUpdate
from canter.policies.policy import Policy
from canter.signals.rewards import Reward, one_for_each
from canter.signals.sizes import Size

_CHUNK = 1024


def bounded(layout: ActionLayout, steps: Batch) -> Batch:
    """With the actions as the env took them, where bounded ones run from -1 to 1."""
    if not (split := layout.continuous):
        return steps
    taken, scaled = layout.bounded(steps.action[:, :split]), layout.scaled[:split]
    clipped = taken.clamp(-1, 1)
    taken = clipped if scaled.all() else clipped.where(taken.new_tensor(scaled.tolist()) > 0, taken)
    return steps.replace(action=torch.cat([taken, steps.action[:, split:]], 1))


def in_chunks(function: Callable[[Batch], Tensor], steps: Batch) -> Tensor:
    """So that a round of images need not pass through a network at once."""
    starts = range(0, len(steps.reward), _CHUNK)
    parts = (each_array(lambda x, at=at: x[at : at + _CHUNK], dict(steps)) for at in starts)
    return torch.cat([function(Batch(part)) for part in parts])


class Term(nn.Module):
    """``factor`` takes its model's reward to the env's units, and ``weight`` then applies."""

    factor: Tensor

    def __init__(
        self, name: str, options: Reward, policy: Policy, engine: Engine, gamma: float
    ) -> None:
        super().__init__()
        self.name, self.options, self._layout = name, options, policy.layout
        self._engine = (engine,)  # in a tuple, so that it is not a submodule
        self.model: Any = options.build(policy)
        if not isinstance(self.model, nn.Module) or not hasattr(self.model, "reward"):
            raise UsageError(
                f"{type(options).__name__}.build returned {self.model!r:.40}. Return an nn.Module "
                "with a method reward(steps)."
            )
        self.size = Size(policy.spec.n_envs, gamma)
        self.weight = engine.scalar(f"{name}_weight", options.weight)
        self.register_buffer("factor", torch.zeros(()))
        self.step = None
        if hasattr(self.model, "loss"):
            self.optimizer = engine.optimizer(self.model, lr=options.lr)
            self.step = SideUpdate(engine, self._step)
            self.step.name = f"the update of {name}"

    @property
    def column(self) -> str:
        """The extra that keeps a reward which is given once."""
        return f"reward/{self.name}"

    def of_model(self, steps: Batch) -> Tensor:
        return one_for_each(self.name, self.model.reward(bounded(self._layout, steps)), steps)

    def unscaled(self, steps: Batch) -> Tensor:
        return steps.extras[self.column] if self.options.in_order else self.of_model(steps)

    def forward(self, steps: Batch) -> Tensor:
        return self.weight * self.factor * self.unscaled(steps)

    def measure(self, steps: Batch, env: Size, usual_step: float) -> None:
        """Take in new steps, in their order."""
        (engine,), values = self._engine, in_chunks(self.unscaled, steps)
        if not values.isfinite().all():
            raise UsageError(f"{self.name}'s reward is NaN or infinite. Keep it finite.")
        self.size.observe(values, steps["first"], engine.ranks)
        self.factor.fill_(self.size.to_match(env, usual_step))
        engine.log({self.column: (self.weight * self.factor * values).mean()})

    def learn(self, draw: Draw) -> None:
        if self.step is None:
            return
        shown = None
        if (data := getattr(self.options, "data", None)) is not None:
            rows = (
                self._engine[0].stream(self.name).integers(len(data), size=len(draw.arguments[0]))
            )
            shown = {"obs": data.obs_at(rows)}
            if data.next_obs is not None:
                shown["next_obs"] = data.obs_at(rows, later=True)
            shown["action"] = data.actions_at(rows, ActionLayout(data.spec.action))
        self.step(draw, shown)

    def _step(self, steps: Batch, shown: Any) -> dict[str, Tensor]:
        steps = bounded(self._layout, Batch(steps))
        loss = self.model.loss(steps.replace(demonstrations=shown) if shown else steps)
        loss = steps.mean(loss) if loss.ndim else loss
        self.optimizer.minimize(loss)
        return {f"loss/{self.name}": loss}
