"""The ``VectorEnv`` of a ``TorchEnv``: episodes that run on and on, in tensors that stay in place.

Legend: N envs, M mask entries, S step keys.
"""

import contextlib
import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canter.core.batches import Transition, each_array, host_copy
from canter.core.errors import CanterError, UsageError
from canter.core.protocols import State
from canter.core.seeds import TRAINING_SEEDS, derive, stream
from canter.core.spaces import Leaves
from canter.engine.arguments import upload
from canter.envs.config import EnvConfig
from canter.envs.faults import Fault, raised
from canter.envs.restore.journal import Call, apply
from canter.envs.tensor.attributes import Attributes
from canter.envs.tensor.dynamics import (
    Dynamics,
    Outcome,
    Scene,
    all_hold,
    each_tensor,
    own_copy,
    where,
)
from canter.envs.tensor.engine import EnvEngine
from canter.envs.tensor.methods import dtype_of
from canter.envs.tensor.rng import key_of, later_seed, signed
from canter.envs.tensor.table import StepTable
from canter.envs.values import ActionGuard


class _Tally(NamedTuple):
    """Of the episodes in progress, [N] each."""

    number: Tensor  # how many its env has had before it
    seed: Tensor
    length: Tensor
    total_reward: Tensor
    sums: Any  # [N, S], or None


class TensorEnvs(contextlib.AbstractContextManager["TensorEnvs"]):
    """``advance`` is one step as tensor code, for a collector's graph. ``step`` runs it alone."""

    workers = 0
    worker_pids: Sequence[int] = ()

    def __init__(self, config: EnvConfig, made: Any) -> None:
        self._config, self._made, self.source = config, made, config.source
        self.steps = 0
        """How many vector steps have been taken. Whoever runs ``advance`` counts them."""
        self.restarted: list[int] = []
        self.closed = False
        try:
            self._open()
        except Fault as fault:
            self.close()
            raise fault.error("at its first step", self.source.name) from fault.__cause__
        if not self.source.scoring:
            self.source.given_keys = self.dynamics.given

    def _open(self) -> None:
        config, envs = self._config, range(self._config.n_envs)
        self.dynamics = dynamics = Dynamics(self._made, self.source, config.info_keys)
        self.attributes = Attributes(dynamics, self._trial)
        self.spec = dynamics.spec(config.n_envs)
        self._actions = ActionGuard(self.spec.action)
        seed = torch.tensor([signed(config.seed_of(env, 0) or 0) for env in envs])
        self._lineage = key_of(seed)
        if config.seeding == "independent":  # among many envs, two may have the same first seed
            self._lineage = torch.tensor([derive(config.seed, "lineage", env) for env in envs])
        zeros, width = torch.zeros(config.n_envs, dtype=torch.float64), len(dynamics.names)
        sums = zeros.new_zeros(config.n_envs, width) if width else None
        self._tally = _Tally(zeros.long(), seed, zeros.long(), zeros, sums)
        self._scene = each_tensor(own_copy, self._begin(seed))
        self._stepper: Any = None

    def _begin(self, seed: Tensor) -> Scene:
        with torch.no_grad():
            scene = self.dynamics.begin(key_of(seed))
        self.dynamics.check_scene(scene.obs, scene.mask)
        return scene

    def move_to(self, device: str | torch.device) -> None:
        """On a GPU, ``spec`` then says that it takes and gives tensors there."""
        if torch.device(device) != self.dynamics.device:
            self.dynamics.move_to(torch.device(device))
            self._scene = each_tensor(lambda x: x.to(device), self._scene)
            self._tally = _Tally(*each_array(lambda x: x.to(device), tuple(self._tally)))
            self._lineage, self._stepper = self._lineage.to(device), None
            self.attributes.move()
            self.spec = self.dynamics.spec(self.spec.n_envs)

    @property
    def scene(self) -> Scene:
        """The tensors that ``advance`` changes in place."""
        return self._scene

    def _copied(self, tensors: Any) -> Any:
        return each_array(Tensor.clone if self.spec.tensor_device else host_copy, tensors)

    @property
    def obs(self) -> Leaves:
        return self._copied(self._scene.obs)

    @property
    def mask(self) -> Any:
        return self._copied(self._scene.mask)

    def _next(self, action: Leaves) -> tuple[Outcome, Tensor, Tensor, Scene]:
        """The step, whose episodes it ends, the seeds of their next ones, and what to act on.

        A graph cannot branch, so every env is reset, and that is kept where an episode has ended.
        """
        dynamics, tally = self.dynamics, self._tally
        outcome = dynamics.step(self._scene, action, key_of(tally.seed), tally.length + 1)
        done = outcome.terminated | outcome.truncated
        seed = later_seed(self._lineage, tally.number + 1)
        fresh = dynamics.begin(key_of(seed))
        for name, old in outcome.scene.state.items():
            if (new := fresh.state.get(name)) is None or new.shape != old.shape:
                text = f"reset() no longer gives state[{name!r}] in the shape {list(old.shape)}"
                raise Fault(None, f"{text}. Keep the shapes of the state fixed.", usage=True)
        following = each_tensor(lambda old, new: where(done, new, old), outcome.scene, fresh)
        return outcome, done, seed, following

    def advance(
        self, action: Leaves, table: StepTable, tests: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Step, and write that to ``table``. Returns the rewards, the ends, and if all is well.

        If it is not, as where one of ``tests`` fails, nothing moves on, and ``fault`` says why.
        """
        dynamics, scene, tally = self.dynamics, self._scene, self._tally
        outcome, done, seed, following = self._next(action)
        after, reward, terminated, truncated, numbers = outcome
        next_obs = dynamics.final_obs(outcome, scene)
        tests = [*tests, *dynamics.payable(outcome), *dynamics.usable(next_obs)]
        ok = all_hold([*tests, *dynamics.usable(following.obs, following.mask)])
        length, total = tally.length + 1, tally.total_reward + reward
        sums = None if numbers is None else tally.sums + numbers
        step = scene.obs, action, reward, next_obs, terminated, truncated
        masks = scene.mask, dynamics.final_mask(after.mask)
        table.write((*step, *masks, numbers), (total, length, tally.seed, sums), done, ok)
        if dynamics.info_keys:  # of which only the last step's count
            kept = sums[:, : len(dynamics.step_keys)]  # type: ignore[index]
            sums = torch.cat([kept, torch.zeros_like(numbers[:, kept.shape[1] :])], 1)
        running = each_array(lambda x: where(done, x.new_zeros(()), x), (length, total, sums))
        counted = tally.number + done.long(), where(done, seed, tally.seed), *running
        each_array(
            lambda old, new: old.copy_(where(ok, new, old)), self._held(), (*following, *counted)
        )
        return reward, done, ok

    def _held(self) -> tuple[Any, ...]:
        return (*self._scene, *self._tally)

    def _trial(self) -> Any:
        action = self.dynamics.random_action(self._scene.mask, self.spec.n_envs, stream(0, "trial"))
        outcome, _, _, following = self._next(action)
        return tuple(outcome.scene), outcome[1:], tuple(following)

    def error(self, fault: Fault) -> CanterError:
        """For a fault in the step that is being taken."""
        when = f"step {self.steps + 1}"
        if fault.env is not None:
            length, seed = int(self._tally.length[fault.env]), int(self._tally.seed[fault.env])
            when += f" (step {length + 1} of the episode with seed {seed})"
        return fault.error(when, self.source.name)

    def fault(self, table: StepTable) -> Fault:
        """What was wrong with the step at the table's cursor."""
        row, dynamics = table.read().count, self.dynamics
        block = table.block
        try:
            dynamics.check_payment(block.reward[row], {k: x[row] for k, x in block.extras.items()})
            dynamics.check_scene(tuple(x[row] for x in block.next_obs))
            with torch.no_grad():
                following = self._next(tuple(torch.as_tensor(x[row]) for x in block.action))[3]
            dynamics.check_scene(following.obs, following.mask)
        except Fault as fault:
            return fault
        return Fault(None, "an episode began with an observation or a mask that cannot be used.")

    def prepare(self) -> int:
        """Before a graph runs. Returns a number that changes when graphs have to be made anew."""
        if self.closed:
            raise UsageError("the envs are closed. Make new ones.")
        if self.attributes.seem_changed():
            self._follow()
        return self.attributes.version

    def _follow(self) -> None:
        scene = self._scene
        if self.attributes.follow() and self.spec.mask == "method":  # what is legal may differ now
            try:
                with torch.no_grad():
                    mask = self.dynamics.mask(scene.state)
                self.dynamics.check_scene(scene.obs, mask)
            except Fault as fault:
                raise self.error(fault) from fault.__cause__
            scene.mask.copy_(mask)

    def step(self, action: Leaves) -> Transition:
        version = self.prepare()
        if isinstance(action, tuple | list):
            action = tuple(host_copy(x) if isinstance(x, Tensor) else x for x in action)
        action = self._actions.clean(action, self.spec.n_envs)
        if self._stepper is None or self._stepper.version != version:
            self._stepper = _Stepper(self, version)
        table = self._stepper.table
        try:
            self._stepper.run(action)
            if not (block := table.read()).count:
                raise self.fault(table)
        except Fault as fault:
            raise self.error(fault) from fault.__cause__
        self.steps += 1
        step = copy.copy(table.first_step)
        step.episodes, step.extras = block.episodes.get(0, ()), dict(step.extras)
        return step

    @property
    def eager_reason(self) -> str | None:
        """Why ``step`` could not be traced, once it has run."""
        return self._stepper.engine.eager_reason if self._stepper else None

    def take_back(self) -> bool:
        return True

    def metrics(self) -> dict[str, float]:
        return {}

    def reset(self) -> None:
        self.prepare()
        tally = self._tally
        seed = later_seed(self._lineage, tally.number + 1)
        try:
            scene = self._begin(seed)
        except Fault as fault:
            raise fault.error(f"after step {self.steps}", self.source.name) from fault.__cause__
        zeros = each_array(torch.zeros_like, tally[2:])
        each_array(Tensor.copy_, self._held(), (*scene, tally.number + 1, seed, *zeros))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """One object stands for all the envs, so a method runs once."""
        return [self._apply(Call(name, args, kwargs))] * self.spec.n_envs

    def set_attr(self, name: str, value: Any) -> None:
        self._apply(Call(name, (value,), None))

    def _apply(self, call: Call) -> Any:
        self.prepare()
        try:
            result, has_changed = apply(self.dynamics.env, call)
        except UsageError:
            raise
        except Exception as error:
            fault = raised(None, repr(call.name), error)
            raise fault.error(f"after step {self.steps}", self.source.name) from error
        if has_changed:
            self._follow()
        return result

    def seeds_used(self, seeds: Iterable[int]) -> list[int]:
        """Those of ``seeds`` that a training episode could start from."""
        first = self._config.seeds_used(seeds := list(seeds), self.spec.n_envs)
        return [int(seed) for seed in seeds if seed in first or int(seed) in TRAINING_SEEDS]

    def state_dict(self) -> State:
        if not self.closed:
            self._follow()
        state, obs, mask, *tally = each_array(_storable, self._held())
        return {
            "steps": self.steps,
            "state": state,
            "obs": list(obs),
            "mask": mask,
            "tally": tally,
            "lineage": host_copy(self._lineage),
            "attributes": self.attributes.state_dict(),
        }

    def load_state_dict(self, state: State) -> list[str]:
        self.prepare()
        ours, names = each_array(_real, (*self._held(), self._lineage)), ("state", "obs", "mask")
        saved = (*map(state.get, names), *state.get("tally", ()), state.get("lineage"))
        if _outline(saved) != _outline(ours):
            raise UsageError(
                f"the saved envs had other shapes of state or observation than {self.source.name} "
                "has now. Use the same env, n_envs and step_keys."
            )
        each_array(upload, ours, saved)
        self.steps = state["steps"]
        return self.attributes.load_state_dict(state["attributes"])

    def close(self) -> None:
        if not self.closed:
            self.closed, self._stepper = True, None
            self.source.release(self._made)

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Stepper:
    """One step on given actions. It is traced and never compiled, so it has the eager bits."""

    def __init__(self, envs: TensorEnvs, version: int) -> None:
        dynamics, spec = envs.dynamics, envs.spec
        self.version, self.table = version, StepTable(dynamics, spec.n_envs)
        self._action = action = tuple(
            torch.zeros((spec.n_envs, *leaf.shape), dtype=dtype_of(leaf), device=dynamics.device)
            for leaf in spec.action.leaves
        )
        self._views = self.table.shown(action)
        self.engine = EnvEngine(dynamics)
        self._procedure = self.engine.procedure(lambda: envs.advance(action, self.table))

    def run(self, action: Leaves) -> None:
        for view, batch in zip(self._views, action, strict=True):
            view[...] = torch.from_numpy(batch) if isinstance(view, Tensor) else batch
        self.table.rewind()
        self._procedure()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _storable(tensor: Tensor) -> Any:
    return host_copy(tensor.float() if tensor.dtype == torch.bfloat16 else _real(tensor))


def _outline(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _outline(part) for name, part in tree.items()}
    if isinstance(tree, tuple | list):
        return [_outline(part) for part in tree]
    return None if tree is None else tuple(tree.shape)
