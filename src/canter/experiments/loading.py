"""Open a stored policy, or start a learner from an earlier one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from canter.core.errors import StorageError, UsageError
from canter.core.protocols import Learner
from canter.nets.networks import Factory
from canter.policies.files import load_matching, load_policy, read_policy
from canter.policies.policy import Policy
from canter.runs import Checkpoints, RunFolder
from canter.training.results import Run


def policy_file(path: str | os.PathLike[str], best: bool = False) -> Path:
    folder = RunFolder(path)
    if not folder.path.is_dir():
        if best:
            raise UsageError(f"{path} is not a run folder, so it has no best policy to choose.")
        return folder.path
    file = folder.best if best else folder.policy
    if not file.exists():
        cause = "was never evaluated" if best else "has not saved a policy yet"
        raise StorageError(
            f"the run in {path} {cause}: there is no {file.name}."
            if folder.exists
            else f"{path} is not a run folder. Give a folder that train wrote, or a policy file."
        )
    return file


def load(
    path: str | os.PathLike[str],
    best: bool = False,
    *,
    allow: str | Iterable[str] = (),
    encoder: Factory = None,
    actor: Factory = None,
    critic: Factory = None,
) -> Policy:
    """The policy in a run folder or a policy file. It needs no env and no compiler.

    A policy that has the user's own networks needs their factories again, or ``allow``, which
    names the modules that may be imported to find them.
    """
    factories = {"encoder": encoder, "actor": actor, "critic": critic}
    return load_policy(
        policy_file(path, best), factories, [allow] if isinstance(allow, str) else list(allow)
    )


def initialize(learner: Learner, init: Any) -> None:
    """Copy the policy's weights, and from a run of the same kind its critics and statistics too."""
    whole: dict[str, Any] = {}
    if isinstance(init, Run):
        weights, whole = init.policy.state_dict(), init.learner.state_dict()
    elif isinstance(init, Policy):
        weights = init.state_dict()
    elif isinstance(init, str | os.PathLike):
        weights = read_policy(policy_file(init))["weights"]
        if RunFolder(init).path.is_dir() and (checkpoint := Checkpoints(RunFolder(init)).load()):
            whole = checkpoint.state["learner"]
    else:
        raise UsageError(f"init takes a Run, a policy or a path, not a {type(init).__name__}.")
    ours = learner.state_dict()
    optimizers = tuple(f"{name}." for name in learner.engine.optimizer_names())
    learned = [
        name
        for name, x in ours.items()
        if isinstance(x, torch.Tensor) and not name.startswith(optimizers)
    ]
    if all(name in whole and whole[name].shape == ours[name].shape for name in learned):
        for name in learned:
            ours[name].copy_(torch.as_tensor(whole[name]))
    else:
        load_matching(learner.policy, weights, "init")
        learner.engine.reset_targets()
