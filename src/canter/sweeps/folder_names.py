"""A folder for each label, under a name that every system allows and keeps apart from the rest."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³])(\.|$)", re.IGNORECASE)
"""Windows takes these for devices, whatever follows a dot."""


class FolderNames:
    """The disks of Windows and macOS ignore case, so of ``PPO`` and ``ppo`` the later is marked."""

    def __init__(self) -> None:
        self._taken: dict[Path, set[str]] = {}

    def within(self, parent: Path, label: str) -> Path:
        taken = self._taken.setdefault(parent, set())
        with suppress(OSError):
            taken.update(os.listdir(parent))
        safe = re.sub(r"[^\w.-]+", "-", label).strip("-.")[:60]
        mark = hashlib.sha256(label.encode()).hexdigest()[:6]
        usual = safe if safe and safe == label else f"{safe or 'x'}-{mark}"
        marked = f"{safe.replace('.', '-')}-{mark}"
        has_twin = usual.casefold() in map(str.casefold, taken)
        is_unfit = has_twin or marked in taken or _DEVICE.match(usual)
        name = marked if is_unfit and usual not in taken else usual
        taken.add(name)
        return parent / name
