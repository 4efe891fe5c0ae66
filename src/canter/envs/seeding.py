"""Which seed each training episode starts from."""

from collections.abc import Iterable
from dataclasses import dataclass

from canter.core.errors import unknown
from canter.core.seeds import TRAINING_SEEDS, episode_seed

MODES = ("independent", "consecutive", "repeat")


@dataclass(frozen=True)
class Seeding:
    mode: str
    seed: int

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise unknown("env_seeding", self.mode, MODES)

    def of(self, env: int, episode: int) -> int | None:
        """The seed to reset with, or ``None`` to let the env's generator run on."""
        if self.mode == "independent":
            return episode_seed(self.seed, env, episode)
        if episode:
            return None
        return self.seed + env if self.mode == "consecutive" else self.seed

    def used(self, seeds: Iterable[int], n_envs: int) -> list[int]:
        """Those of ``seeds`` that some episode could start from."""
        count = n_envs if self.mode == "consecutive" else 1
        possible = range(self.seed, self.seed + count)
        if self.mode == "independent":
            possible = TRAINING_SEEDS
        return [int(seed) for seed in seeds if int(seed) in possible]
