"""Open a stored policy."""

import os
from collections.abc import Iterable
from pathlib import Path

from canter.core.errors import StorageError, UsageError
from canter.nets.networks import Factory
from canter.policies.files import load_policy
from canter.policies.policy import Policy
from canter.runs import RunFolder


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
