"""Cloning by flow matching, of chunks of actions (Chi et al., 2023; Black et al., 2024).

Legend: B batch, H steps of a chunk, A action scalars.
"""

from typing import Any

import numpy as np
from torch import Tensor, nn

from canter.algorithms.sampling import Sampler
from canter.core.batches import TEACHER, Batch
from canter.core.errors import UsageError
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine import Engine
from canter.policies.flow import Flow
from canter.policies.normalizers import Normalization
from canter.policies.policy import Policy


class FlowLearner(nn.Module):
    def __init__(self, options: Any, spec: EnvSpec, engine: Engine) -> None:
        super().__init__()
        self.options, self.engine = options, engine
        head = {
            "chunk": options.action_chunk,
            "steps": options.flow_steps,
            "hidden": options.hidden,
        }
        self.policy = Policy.for_learner(options, spec, engine, Flow, **head)
        self.normalization = Normalization.of(self.policy, options)
        self.replay = Sampler(self, _chunk=options.action_chunk)
        self.optimizer = engine.optimizer(self.policy, **options.optimizer_settings)
        self.step = engine.update(self._step)

    def _step(self, batch: Batch, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        """From ``noise`` straight to the actions [B, H * A], the velocity is their difference."""
        policy, actions = self.policy, batch.get(TEACHER, batch.action)
        context = policy.network(policy.prepare(batch.obs))
        velocity = policy.rule.velocity(context, noise + time * (actions - noise), time)
        loss = (velocity - (actions - noise)).square().mean()
        return {"loss/actor": loss, "grad_norm/actor": self.optimizer.minimize(loss)}

    def update(self, data: Dataset) -> None:
        batch, rows = self.replay.draw(data), self.replay.rows
        time = self.engine.stream("noise").random((rows, 1), np.float32)
        self.step(batch, self.engine.noise(rows, self.policy.rule.width), time)

    def value(self, obs: Any, mask: Any = None) -> float:
        raise UsageError("BC has no critic, so it has no value to give.")
