"""Open a stored policy."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from canter.config.reading import read_config
from canter.config.trust import is_trusted, names_in
from canter.core.errors import StorageError, UsageError
from canter.multiagent.policy_files import build_policies
from canter.nets.architecture import Factory
from canter.policies.files import build_policy, read_policy
from canter.tracking import RunFolder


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
    memory: Factory = None,
) -> Any:
    """The policy in a run folder or a policy file. It needs no env and no compiler.

    It is a ``Policy``, or from a game a ``MultiAgentPolicy``.

    A policy that has the user's own networks needs their factories again, or ``allow``, which
    names the modules that may be imported to find them.
    """
    factories = {"encoder": encoder, "actor": actor, "critic": critic, "memory": memory}
    tree = read_policy(file := policy_file(path, best))
    build = build_policies if "roles" in tree else build_policy
    return build(tree, file, factories, [allow] if isinstance(allow, str) else list(allow))


def load_trusting(
    path: str | os.PathLike[str], best: bool = False, allow: Iterable[str] = ()
) -> Any:
    """``load``, which may also import what a run folder's config names, where that is trusted."""
    folder = RunFolder(path)
    if folder.config.is_file():
        file = read_config(folder.config)
        named = names_in([file.options, file.settings.get("policies")])
        allow = (*allow, *(name for name in named if is_trusted(name, folder.path)))
    return load(path, best, allow=allow)
