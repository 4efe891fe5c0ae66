"""How one set of envs is made and seeded, in whichever process."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from canter.core.seeds import TRAINING_SEEDS, episode_seed
from canter.envs.sources import EnvSource

SEEDINGS = ("independent", "consecutive", "repeat")


class EnvConfig(NamedTuple):
    source: EnvSource
    n_envs: int
    info_keys: tuple[str, ...]
    seeding: str = "independent"
    seed: int = 0

    def make(self, env: int, original: bool = False) -> Any:
        return self.source.make(original, self.seed_of(env, 0))

    def seed_of(self, env: int, episode: int) -> int | None:
        """The seed to reset with, or ``None`` to let the env's generator run on."""
        if self.seeding == "independent":
            return episode_seed(self.seed, env, episode)
        if episode:
            return None
        return self.seed + env if self.seeding == "consecutive" else self.seed

    def seeds_used(self, seeds: Iterable[int], n_envs: int) -> list[int]:
        firsts = [self.seed_of(env, 0) for env in range(n_envs)]
        possible = TRAINING_SEEDS if self.seeding == "independent" else firsts
        return [int(seed) for seed in seeds if int(seed) in possible]
