"""The episodes that end at one step of many envs, as columns.

Legend: E episodes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

from canter.core.batches import Episode


@dataclass(eq=False, repr=False)
class EpisodeRows(Sequence[Episode]):
    """Each ``Episode`` is made when the first is asked for, which takes far longer than a step."""

    envs: Any  # [E]
    returns: Any  # [E]
    lengths: Any  # [E]
    seeds: Any  # [E] of objects
    info: Mapping[str, Any]
    """[E] for each entry, masked for the episodes that lack it."""
    summed: tuple[str, ...]

    @cached_property
    def _episodes(self) -> list[Episode]:
        plain = (column.tolist() for column in (self.envs, self.returns, self.lengths, self.seeds))
        infos: list[dict[str, float]] = [{} for _ in range(len(self))]
        for name, column in self.info.items():
            for info, value in zip(infos, column.tolist(), strict=True):
                if value is not None:
                    info[name] = value
        return list(map(Episode, *plain, infos, repeat(False), repeat(None), repeat(self.summed)))

    def __len__(self) -> int:
        return len(self.envs)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._episodes)

    def __getitem__(self, index: Any) -> Any:
        return self._episodes[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._episodes == list(other)

    def __repr__(self) -> str:
        return repr(self._episodes)
