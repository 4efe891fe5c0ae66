"""Named random streams, all derived from a run's one seed."""

import hashlib

import numpy as np

from canter.core.errors import UsageError

# Episode seeds fit a signed 32-bit integer, which is all that many simulators accept. The three
# ranges are disjoint, and the small seeds that people pick by hand lie below all of them.
TRAINING_SEEDS = range(2**20, 2**30)
SELECTION_SEEDS = range(2**30, 2**30 + 2**29)
HELD_OUT_SEEDS = range(2**30 + 2**29, 2**31)


def derive(seed: int, *names: str | int) -> int:
    """A 63-bit seed for the stream called ``names``. Neighbouring seeds share no stream."""
    text = "/".join(str(part) for part in (seed, *names))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def stream(seed: int, *names: str | int) -> np.random.Generator:
    """The generator called ``names``. Its state is ``bit_generator.state``, which is JSON."""
    return np.random.Generator(np.random.PCG64(derive(seed, *names)))


def rank_seed(seed: int, rank: int) -> int:
    """What one rank of a data-parallel run derives its streams from."""
    return derive(seed, "rank", rank) if rank else seed


def episode_seed(seed: int, env: int, episode: int) -> int:
    """The seed of one training episode of one env."""
    return TRAINING_SEEDS[derive(seed, "episodes", env, episode) % len(TRAINING_SEEDS)]


def check_generator(rng: object) -> None:
    if not isinstance(rng, np.random.Generator):
        raise UsageError(
            f"rng is a NumPy generator, not {rng!r:.40}. Pass np.random.default_rng(seed), or in a "
            "learner engine.stream(name)."
        )
