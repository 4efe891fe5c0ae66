"""What an algorithm asks for optimisers, targets, schedules, noise and compiled steps."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, get_args
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from canter.core.errors import DivergedError, UsageError, notice, unknown
from canter.core.schedules import Clock, Linear, Rate
from canter.core.seeds import derive, rank_seed, stream
from canter.engine.adaptive_rate import AdaptiveRate
from canter.engine.attributes import Attributes
from canter.engine.backends import BACKENDS, check_device, choose_backend
from canter.engine.diagnostics import Diagnostics
from canter.engine.distributed.ranks import Ranks
from canter.engine.guidance import Guidance
from canter.engine.native.compiler import prepare
from canter.engine.optimizers import Method, Optimizer
from canter.engine.overrides import check_overrides
from canter.engine.precision import Precision, using_precision
from canter.engine.randomness import lent, seeded
from canter.engine.step_kinds import Estimate, Function, Procedure, RowFunction, Update
from canter.engine.steps import Counts, Step
from canter.engine.targets import Target
from canter.engine.trace.globals import is_library
from canter.engine.wiring import Wiring

M = TypeVar("M", bound=nn.Module)
_IS_TRAINING = attrgetter("training")
_TOLD: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
"""Why steps on a module run eagerly. A learner's engine and a collector's share the policy."""


class Engine(nn.Module):
    """One for each learner. As its submodule, it puts its streams into the learner's state.

    Where ``torch.distributed`` has several ranks, theirs start from the same weights and average
    their gradients, but draw from streams of their own.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        device: str | torch.device = "cpu",
        compile: bool | str = "auto",
        steps: int | None = None,
        precision: Precision = "float32",
        _ranks: Ranks | None = None,
        _clock: Clock | None = None,
    ) -> None:
        super().__init__()
        self.ranks = _ranks or Ranks.current()
        self._shared_seed, self.seed = seed, rank_seed(seed, self.ranks.rank)
        if precision not in get_args(Precision):
            raise unknown("precision", precision, get_args(Precision))
        self.precision = precision
        self.device = check_device("cpu" if device == "auto" else device)
        self.chosen_backend = choose_backend(compile, self.device)
        if (self.chosen_backend, self.device.type) == ("inductor", "cpu"):
            prepare()
        self.clock = _clock or Clock(steps, self.ranks.size)
        self.is_rehearsing = False
        self.counts = Counts()
        self.diagnostics = Diagnostics(self.device)
        self._root: ref[nn.Module] = ref(self)
        self.lends_numpy = True
        """Whether eager steps are lent NumPy's and Python's generators, which only users' need."""
        self._frozen: list[nn.Module] = []
        self._resting: list[nn.Module] = []  # what should be in evaluation mode now
        self._wiring: Wiring | None = None
        self._attributes = Attributes(self)
        self._streams: dict[str, np.random.Generator] = {}
        self._schedules: list[tuple[Linear, Tensor]] = []
        self._rates: dict[str, Rate | Tensor] = {}
        self._schedules_at: list[int] = [-1]
        self._periods: list[int] = []
        self._owned: set[int] = set()
        self._steps: list[ref[Step]] = []
        self.step_backends: list[str] = []
        self._uncompiled: set[int] = set()
        self._said: set[str] = set()
        self._passes: dict[tuple[Any, ...], RowFunction] = {}

    def build(self, learner: Callable[..., M], *args: Any) -> M:
        """``learner(*args, engine)``, with its initial weights drawn from the seed."""
        if any(hasattr(x, "step") and hasattr(x, "reset") for x in args):
            raise UsageError("build takes a spec, not an env. Pass canter.make_envs(env).spec.")
        with _switched_off(torch.backends.cudnn):  # it would move an RNN's weights off their vector
            with seeded(derive(self._shared_seed, "weights"), self.device):
                built = learner(*args, self)
            check_overrides(built, args[0] if args else None)
            self._wiring = Wiring(self.serve(built.to(self.device).eval()))
        self.align()  # ranks may have been given different seeds
        return built

    def extend(self, name: str, make: Callable[[], nn.Module]) -> None:
        """Give the learner one more part, before its first update."""
        with _switched_off(torch.backends.cudnn):
            with seeded(derive(self._shared_seed, name), self.device):
                self.root.add_module(name, make().to(self.device).eval())
            self._wiring = Wiring(self.serve(self.root))
        self.align()

    def guide(self, guidance: Guidance | None) -> None:
        """From now on the learner's updates take that in, or none."""
        for _, step in self._live_steps():
            if type(step) is Update and step.guidance is not guidance:
                step.guidance = guidance
                step.forget_graphs()

    def serve(self, root: M) -> M:
        """Take ``root`` as the module whose state this engine's steps read and change.

        A learner holds its engine. So that dropping it frees all at once, nothing here holds the
        learner itself, and what leads back to the engine through its parts is let go when it dies.
        """
        self._root = ref(root, partial(_release, ref(self)))
        self._frozen[:] = _frozen_parts(root)
        self._attributes = Attributes(root)
        self._resting[:] = [*root.modules()][1:]
        parts = [*root.modules(), getattr(root, "options", self)]
        self.lends_numpy = not all(is_library(type(part).__module__) for part in parts)
        for _, step in self._live_steps():
            step.hold_weakly(root)
        return root

    def release(self) -> None:
        self._frozen.clear()
        self._resting.clear()
        vars(self)["_wiring"] = None  # a module's own way needs PyTorch, which may be gone at exit
        self._passes.clear()
        for _, step in self._live_steps():
            step.release()

    def enlist(self, step: Step) -> int:
        """Returns its place in ``step_backends``."""
        number = len(self._steps)
        is_lowered = number in self._uncompiled and self.chosen_backend == "inductor"
        self._steps.append(ref(step))
        self.step_backends.append("traced" if is_lowered else self.chosen_backend)
        step.hold_weakly(self.root)
        return number

    def _live_steps(self) -> list[tuple[int, Step]]:
        return [(number, step) for number, each in enumerate(self._steps) if (step := each())]

    def is_fixed(self) -> bool:
        return all(step.is_fixed() for _, step in self._live_steps())

    @property
    def root(self) -> nn.Module:
        if (root := self._root()) is None:
            raise UsageError("this engine's learner is gone. Keep the learner, not only its parts.")
        return root

    @property
    def backend(self) -> str:
        """The back end that updates run on: the chosen one, unless one had to fall back."""
        return min([self.chosen_backend, *self.step_backends], key=BACKENDS.index)

    @property
    def updates(self) -> int:
        """How many gradient steps have been taken."""
        return self.counts.updates

    def optimizer(
        self,
        *parts: nn.Module | nn.Parameter,
        lr: Rate,
        method: Method = "adam",
        desired_kl: Rate | None = None,
        **settings: Any,
    ) -> Optimizer:
        """An optimiser for the parameters of ``parts``.

        Frozen parameters are left out, and a shared one belongs to the first optimiser that names
        it. ``settings``: max_grad_norm, weight_decay, betas, eps, alpha and momentum. After each
        step it calls ``constrain()`` on the layers that are marked ``is_constrained``. With
        ``desired_kl``, the rate only begins at ``lr``, and follows the KL that ``minimize`` gets.
        """
        parameters = []
        for part in parts:
            for parameter in (
                part.to(self.device).parameters() if isinstance(part, nn.Module) else [part]
            ):
                if parameter.requires_grad and id(parameter) not in self._owned:
                    if parameter.dtype != torch.float32:
                        raise UsageError(
                            f"a network has {parameter.dtype} parameters. Canter trains in "
                            "float32: call .float() on it."
                        )
                    parameter.data = parameter.data.to(self.device)
                    self._owned.add(id(parameter))
                    parameters.append(parameter)
        if not parameters:
            raise UsageError(
                "a network has nothing to learn: its parameters are all frozen or shared with "
                "another network. Let each factory call return a new module."
            )
        own = set(map(id, parameters))
        layers = [x for part in parts if isinstance(part, nn.Module) for x in part.modules()]
        settings["constraints"] = [
            layer.constrain
            for layer in dict.fromkeys(layers)
            if getattr(layer, "is_constrained", False) and id(layer.weight) in own
        ]
        rate: Tensor | AdaptiveRate
        if desired_kl is None:
            rate = self.scalar("lr", lr)
        else:
            start = lr.start if isinstance(lr, Linear) else lr
            rate = AdaptiveRate(start, self.scalar("desired_kl", desired_kl))
            self._rates["lr"] = rate.value
        return Optimizer(parameters, rate, method, averages=self.ranks.size > 1, **settings)

    def target(self, network: nn.Module) -> Target:
        return Target(network.to(self.device))

    def reset_targets(self) -> None:
        """Make each target network equal to its source."""
        for module in self.root.modules():
            if isinstance(module, Target):
                module.follow()

    def align(self) -> None:
        """Give every rank the state of rank 0, but for modules that are ``own_to_rank``.

        Weights agree anyway on like machines. Batch statistics do not.
        """
        if self.ranks.size > 1:
            shared = [m for m in self.root.modules() if not getattr(m, "own_to_rank", False)]
            parts = [x.detach() for m in shared for x in (*m.parameters(False), *m.buffers(False))]
            parts = [part for part in parts if part.dtype == torch.float32]
            first = self.ranks.take_first_(torch.cat([part.flatten() for part in parts]))
            for part, values in zip(parts, first.split([x.numel() for x in parts]), strict=True):
                part.copy_(values.view_as(part))

    def optimizer_names(self) -> list[str]:
        return [name for name, part in self.root.named_modules() if isinstance(part, Optimizer)]

    def scalar(self, name: str, rate: Rate) -> Tensor:
        """A number or a schedule as a 0-d tensor, which is kept current and logged."""
        tensor = torch.tensor(float(self.clock.read(rate)), device=self.device)
        self._rates.setdefault(name, rate)
        if isinstance(rate, Linear):
            self._schedules.append((rate, tensor))
        return tensor

    def every(self, period: int) -> Callable[[], bool]:
        """A test that passes once for each ``period`` steps, however seldom it is asked."""
        number = len(self._periods)
        self._periods.append(0)

        def is_due() -> bool:
            before, self._periods[number] = self._periods[number], self.clock.step // period
            return self._periods[number] > before

        return is_due

    def is_turn(self, period: int) -> bool:
        """Whether the coming update is the last of each ``period`` of them."""
        return (self.updates + 1) % period == 0

    def stream(self, name: str) -> np.random.Generator:
        """A named random stream, saved with the learner."""
        if name not in self._streams:
            self._streams[name] = stream(self.seed, name)
        return self._streams[name]

    def noise(self, *shape: int) -> NDArray[np.float32]:
        """Standard normal noise, to pass to an update."""
        return self.stream("noise").standard_normal(shape, np.float32)

    def update(self, function: Callable[..., dict[str, Tensor] | None]) -> Update:
        """``function`` as one compiled call. It returns the numbers to log."""
        return Update(self, function)

    def function(self, function: Callable[..., Tensor]) -> Function:
        return Function(self, function)

    def over_rows(
        self, function: Callable[..., Tensor], *parts: nn.Module
    ) -> Callable[..., Tensor]:
        """``partial(function, *parts)`` for a round's rows, compiled where the updates are."""
        if self.chosen_backend != "inductor" or self.device.type != "cpu":
            return partial(function, *parts)
        if (key := (function, *parts)) not in self._passes:
            self._passes[key] = RowFunction(self, partial(function, *parts))
            self._passes[key].name = "a round's forward pass"
        return self._passes[key]

    def procedure(self, function: Callable[..., None]) -> Procedure:
        return Procedure(self, function)

    def estimate(self, function: Callable[..., Tensor]) -> Estimate:
        """``function`` as one compiled call that returns a mean over its batch."""
        return Estimate(self, function)

    def log(self, values: dict[str, Tensor]) -> None:
        """Report numbers from outside an update."""
        tally = self.diagnostics.tally(tuple(values))
        tally.add(values)
        tally.count_update()

    @contextmanager
    def inference(self) -> Iterator[None]:
        """For forward passes outside an update."""
        self.settle()
        with torch.no_grad(), self.own_randomness(users_code=True):
            yield

    def settle(self) -> None:
        """Undo a user's ``train()``, which would leave dropout on outside an update."""
        if any(map(_IS_TRAINING, self._resting)):
            self.root.eval()

    def shared_randomness(self, name: str) -> AbstractContextManager[None]:
        """The global generators, the same at this step on each rank and after a resume."""
        return lent(derive(self._shared_seed, name, self.clock.step), self.device)

    def own_randomness(
        self, advance: bool = True, users_code: bool = False
    ) -> AbstractContextManager[None]:
        """Only ``users_code``, run as it is written, may draw from more than PyTorch."""
        self.counts.calls += advance
        lend = lent if users_code and self.lends_numpy else seeded
        return lend(derive(self.seed, "dropout", self.counts.calls), self.device)

    @contextmanager
    def training_mode(self) -> Iterator[None]:
        """Dropout and batch statistics are on inside an update, but not in frozen modules."""
        with ExitStack() as stack:
            recurrent = [x for x in self.root.modules() if isinstance(x, nn.RNNBase)]
            if any(isinstance(module, nn.LSTM) for module in recurrent):
                # oneDNN's LSTM keeps a workspace that a graph cannot carry to the backward pass.
                stack.enter_context(_switched_off(torch.backends.mkldnn))
            if self.device.type == "cuda" and recurrent:
                # cuDNN's RNNs cannot be traced.
                stack.enter_context(_switched_off(torch.backends.cudnn))
            stack.enter_context(using_precision(self.precision, self.device))
            stack.callback(_set_mode, self.root, False)
            stack.callback(self._resting.extend, self._resting[:])
            self._resting.clear()
            _set_mode(self.root, True)
            for module in self._frozen:
                module.eval()
            yield

    def refresh_schedules(self) -> None:
        if self._schedules and self._schedules_at[0] != self.clock.step:
            self._schedules_at[0] = self.clock.step
            for rate, tensor in self._schedules:
                tensor.fill_(self.clock.read(rate))

    def metrics(self) -> dict[str, float]:
        """The mean diagnostics since the last call, and where each schedule stands."""
        rates = {
            f"schedule/{name}": float(rate) if isinstance(rate, Tensor) else self.clock.read(rate)
            for name, rate in self._rates.items()
        }
        return {**self.diagnostics.drain(), **rates, "train/updates": self.updates}

    def rehearse(self, update: Callable[[], None], times: int) -> dict[str, float]:
        """The mean diagnostics of updates that are each undone, on the same draws at every call."""
        state = copy.deepcopy(self.root.state_dict())
        tensors = {name: x for name, x in state.items() if isinstance(x, Tensor)}
        self.diagnostics.drain()
        for name, rng in self._streams.items():
            rng.bit_generator.state = stream(self.seed, "rehearsal", name).bit_generator.state
        self.counts.updates = self.counts.calls = 0
        self.is_rehearsing = True
        try:
            for _ in range(times):
                update()
                self.root.load_state_dict(tensors, strict=False)
            return self.diagnostics.drain()
        finally:
            self.is_rehearsing = False
            self.root.load_state_dict(state)

    def check_finite(self) -> None:
        """Raise if an update has reported, or left behind, anything that is not finite."""
        self.diagnostics.check()
        for name, parameter in self.root.named_parameters():
            if not parameter.isfinite().all():
                raise DivergedError(f"{name} is no longer finite. Lower the learning rate.")

    def check_wiring(self, quickly: bool = False) -> None:
        """Raise if the learner's parts, or which of them learn, have changed since ``build``."""
        if self._wiring is not None:
            self._wiring.check_frozen() if quickly else self._wiring.check()

    def say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)

    def say_eager(self, name: str, reason: str) -> None:
        """Once for each engine, unless another that has the same modules has given that reason."""
        told = [_TOLD.setdefault(module, set()) for module in self.root.modules()]
        if "eager" not in self._said and not any(reason in reasons for reasons in told):
            notice(f"{name} runs eagerly, which is slower, since {reason}.")
        self._said.add("eager")
        for reasons in told:
            reasons.add(reason)

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "a learner cannot be copied or pickled, since its updates are bound to its tensors. "
            "Copy learner.policy, or build another learner and load this one's state_dict into it."
        )

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "step": self.clock.step,
            "periods": list(self._periods),
            "counts": dict(vars(self.counts)),
            "streams": {name: rng.bit_generator.state for name, rng in self._streams.items()},
            "diagnostics": self.diagnostics.state_dict(),
            "attributes": self._attributes.changed(self.root) if self._wiring else {},
            "uncompiled": [
                number
                for number, step in self._live_steps()
                if self.chosen_backend == "inductor" and not step.stays_compiled()
            ],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.clock.step = state["step"]
        self._periods[:] = state["periods"]
        vars(self.counts).update(state["counts"])
        self._schedules_at[0] = -1
        for name in {*self._streams, *state["streams"]}:
            unused = stream(self.seed, name).bit_generator.state
            self.stream(name).bit_generator.state = state["streams"].get(name, unused)
        self.diagnostics.load_state_dict(state["diagnostics"])
        if self._wiring:
            self._attributes.restore(self.root, state.get("attributes", {}))
        # What had stopped running compiled goes on so, or the run would have other bits.
        self._uncompiled = set(state.get("uncompiled", ()))
        for number, step in self._live_steps():
            if number in self._uncompiled and step.backend == "inductor":
                step.fall_back("traced")


def _release(engine: ref[Engine], _: object) -> None:
    if (alive := engine()) is not None:
        alive.release()


@contextmanager
def _switched_off(library: Any) -> Iterator[None]:
    before, library.enabled = library.enabled, False
    try:
        yield
    finally:
        library.enabled = before


def _set_mode(module: nn.Module, training: bool) -> None:
    """``module.train(training)``, which twice in each eager update would be a quarter of it."""
    own = vars(module)
    if type(module).train is not nn.Module.train or "train" in own:
        module.train(training)
        return
    own["training"] = training
    for child in own["_modules"].values():
        if child is not None:
            _set_mode(child, training)


def _frozen_parts(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, Target):  # it sees to its own mode
        return []
    learns = [parameter.requires_grad for parameter in module.parameters()]
    if learns and not any(learns):
        return [module]
    return [part for child in module.children() for part in _frozen_parts(child)]
