"""A policy's greedy episodes of a ``TorchEnv``, with acting and stepping in one graph.

They are the episodes that ``EpisodeRunner`` would play, without its Python at each step.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from canter.core.batches import Episode, each_array
from canter.envs.faults import Fault
from canter.envs.tensor.dynamics import Outcome, all_hold, each_tensor, is_finite, own_copy, where
from canter.envs.tensor.engine import EnvEngine
from canter.envs.tensor.rng import key_of, signed
from canter.envs.tensor.rows import TensorRows
from canter.policies.policy import Policy

BLOCK = 8
"""Steps between two looks at whether all episodes have ended."""


class BatchedPlay:
    """The graph stops short of each episode's last step, which it then takes over and over."""

    def __init__(self, policy: Policy, rows: TensorRows) -> None:
        self.policy, self._dynamics, self._width = policy, rows.dynamics, rows.width
        self._decode = policy.layout.tensor_decoder(policy.device)
        self._key, self._steps = (torch.zeros(rows.width, dtype=torch.int64) for _ in range(2))
        self._total = torch.zeros(rows.width, dtype=torch.float64)
        self._sums = self._total.new_zeros(rows.width, len(rows.dynamics.names))
        self._memory = torch.zeros(rows.width, policy.state_size)
        self._is_sound = torch.tensor(True)
        self._scene: Any = None
        self.engine = EnvEngine(rows.dynamics, "eager" if policy.backend == "eager" else "traced")
        self.engine.serve(policy)
        self._procedure = self.engine.procedure(self._take_step)
        self._procedure.name = f"evaluating in {rows.dynamics.source.name}"

    def _next(self) -> tuple[Outcome, Tensor, list[Tensor]]:
        """The coming step, the policy's memory after it, and the tests that must hold for it."""
        scene, dynamics, policy = self._scene, self._dynamics, self.policy
        memory = self._memory if policy.state_size else None
        action, memory = policy.choose(scene.obs, scene.mask, memory)
        tests = [is_finite(action)] if policy.layout.continuous else []
        tests += dynamics.usable(scene.obs, scene.mask)
        outcome = dynamics.step(scene, dynamics.typed(self._decode(action)), self._key, self._steps)
        return outcome, policy.paid(memory, outcome.reward), tests

    def _take_step(self) -> None:
        (after, reward, terminated, truncated, numbers), memory, tests = self._next()
        done = terminated | truncated
        if tests:
            self._is_sound.logical_and_(all_hold(tests))
        old = [*self._scene, self._steps, self._total]
        new = [*after, self._steps + 1, self._total + reward]
        if numbers is not None:
            old, new = [*old, self._sums], [*new, self._sums + numbers]
        if memory is not None:
            old, new = [*old, self._memory], [*new, memory]
        each_array(Tensor.copy_, old, each_array(lambda x, y: where(done, x, y), old, new))

    @torch.no_grad()
    def play(self, seeds: Sequence[int], max_steps: int) -> list[Episode] | None:
        """``None`` if anything goes wrong, which playing step by step can put into words."""
        with suppress(Fault):
            self._begin(seeds)
            step = 1
            while step < max_steps and self._steps.max() == step:
                self._procedure(count := min(BLOCK, max_steps - step))
                step += count
            with self.engine.inference():
                return self._finish(seeds)
        return None

    def _begin(self, seeds: Sequence[int]) -> None:
        every = [*seeds, *[seeds[0]] * (self._width - len(seeds))]
        self._key.copy_(key_of(torch.tensor([signed(int(seed)) for seed in every])))
        scene = self._dynamics.begin(self._key)
        self._scene = self._scene or each_tensor(own_copy, scene)
        each_tensor(Tensor.copy_, self._scene, scene)
        for tensor in (self._total, self._sums, self._memory):
            tensor.zero_()
        self._steps.fill_(1)
        self._is_sound.fill_(True)

    def _finish(self, seeds: Sequence[int]) -> list[Episode] | None:
        dynamics, (last, _, tests) = self._dynamics, self._next()
        info, keys = self._sums, len(dynamics.step_keys)
        if last.numbers is not None:
            info = torch.cat([(info + last.numbers)[:, :keys], last.numbers[:, keys:]], 1)
        total = self._total + last.reward
        tests += dynamics.usable(dynamics.final_obs(last, self._scene))
        if not all_hold([self._is_sound, *tests, is_finite(total), is_finite(info[:, :keys])]):
            return None
        ends = [x.tolist() for x in (total, self._steps, info, ~(last.terminated | last.truncated))]
        return [
            Episode(
                row, total, length, int(seed), dynamics.info(info), capped, None, dynamics.summed
            )
            for row, (seed, total, length, info, capped) in enumerate(
                zip(seeds, *ends, strict=False)
            )
        ]
