"""The device, threads and back end of a run, chosen from its size and never from a clock."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from canter.config.config import Config
from canter.core.errors import notice
from canter.core.limits import cores
from canter.core.specs import EnvSpec
from canter.engine.backends import check_device, choose_backend
from canter.engine.distributed.ranks import Ranks
from canter.nets.entities import multiply_adds_of
from canter.nets.layers import multiply_adds

THREADS_FROM = 8e6
"""Multiply-adds in one forward pass of a batch, from which a second thread pays."""
GPU_FROM = 1.5e7
MAX_THREADS = 8
ACTING_CALLS = 10
"""Compiling saves as much on this many vector steps as on one small update."""
NATIVE_CALLS = 3
"""The same where the env is compiled too."""


@dataclass(frozen=True)
class Resources:
    device: str
    threads: int
    backend: str

    def setup(self, config: Config) -> dict[str, Any]:
        """The arguments of an algorithm's ``build``, beside its spec, seed and steps."""
        return {"device": self.device, "compile": self.backend, "precision": config.precision}


def work_of_a_batch(algorithm: Any, spec: EnvSpec) -> float:
    """A rough count of the multiply-adds in one forward pass, for the default networks."""
    hidden = getattr(algorithm, "critic_hidden", None) or getattr(algorithm, "hidden", ())
    styles = getattr(algorithm, "network", "mlp"), getattr(algorithm, "cnn", "plain")
    one = multiply_adds(spec.obs, hidden, *styles) + multiply_adds_of(spec.tables, hidden)
    return one * getattr(algorithm, "batch_size", getattr(algorithm, "rollout_steps", 256))


def own_cores(config: Config) -> int:
    """Those that are left to this process by the other ranks here, and by its actor."""
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if Ranks.current().size > 1 else 1
    return max(cores() // here - config.overlap, 1)


def choose_resources(config: Config, spec: EnvSpec, is_native: bool = False) -> Resources:
    """``is_native`` says that the envs are a ``TorchEnv``, which is compiled with the policy."""
    algorithm, steps = config.algorithm, config.steps or 0
    if not algorithm.needs.offline:
        steps //= Ranks.current().size
    game, device = spec.game, config.device
    work = max(work_of_a_batch(algorithm, each) for each in spec.agent_specs)
    at_once = game and not game.turn_based and config.policies != "separate"
    agents = max(len(group.agents) for group in game.groups) if game and at_once else 1
    if device.lower() == "auto":
        on_gpu = work >= GPU_FROM and torch.cuda.is_available()
        device = spec.tensor_device or ("cuda" if on_gpu else "cpu")
    checked = check_device(device)
    if config.precision == "tf32" and checked.type == "cpu":
        notice("tf32 is a GPU's format, so on the CPU this run is in float32.")
    wanted = 2 + int(math.log(work / THREADS_FROM, 4)) if work >= THREADS_FROM else 1
    threads = config.threads or min(wanted, own_cores(config), MAX_THREADS)
    acting = 0 if algorithm.needs.offline else steps / spec.n_envs
    updates = algorithm.expected_updates(steps, agents)
    # Compiling saves more where an actor and its critics learn in turn, and on large networks.
    size = math.sqrt(max(work / THREADS_FROM, 1)) if checked.type == "cpu" else 1
    updates *= size * (2 if hasattr(algorithm, "n_critics") else 1)
    calls = NATIVE_CALLS if is_native else ACTING_CALLS
    backend = choose_backend(config.compile, checked, updates + acting / calls)
    return Resources(str(checked), threads, backend)


def as_before(config: Config, past: dict[str, Any]) -> Config:
    """What was chosen automatically at the start stays so, where the machine allows."""
    if not (before := past.get("resources")):
        return config
    device = before["device"] if before["device"] == "cpu" else "auto"
    return config.replace(
        device=device if config.device == "auto" else config.device,
        threads=config.threads or before["threads"],
        compile=before["backend"] if config.compile == "auto" else config.compile,
    )
