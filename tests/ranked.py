"""What ``training/test_ranks.py`` runs under torchrun. Each rank leaves what it saw in a file."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from naive import CONTINUOUS, DISCRETE, B, batch_of
from probes import QUIET, Chain, inputs, small, tensors, until_signalled

import canter
from canter.buffers.replay import Chunk
from canter.core.batches import Batch
from canter.engine.distributed.ranks import Ranks

HALVES = [
    ("dqn", "inductor"),
    ("sac", "traced"),
    ("sac", "eager"),
    ("td3", "traced"),
    ("ppo", "traced"),
]


def update_on(name, backend, rows):
    """The learner after three updates on those rows of a fixed batch."""
    plain = {"normalize_advantage": False, "normalize_obs": False} if name == "ppo" else {}
    learner = small(name, **plain).build(
        DISCRETE if name == "dqn" else CONTINUOUS, seed=Ranks.current().rank, compile=backend
    )
    for seed in range(3):
        torch.manual_seed(seed)
        whole = batch_of(torch.randint(4, (B, 1)).float() if name == "dqn" else torch.rand(B, 2))
        batch = Batch(
            (name, tuple(x[rows] for x in c) if isinstance(c, tuple) else c[rows])
            for name, c in whole.items()
            if c is not None
        )
        noise = torch.randn(2, B, 2)[:, rows]
        if name == "ppo":
            columns = {"log_prob": noise[0, :, 0] - 2, "advantage": batch.reward, "mask": None}
            columns |= {"target": noise[1, :, 0], "value": noise[1, :, 1]}
            weight = torch.full_like(batch.reward, 1 / len(batch.reward))
            learner.step(batch.replace(weight=weight, **columns))
        elif name == "td3":
            learner.step(batch, noise[0], with_actor=True)
        else:
            learner.step(batch, *[noise] * (name == "sac"))
    assert learner.engine.backend == backend
    return tensors(learner)


class Watch:
    """Keeps the state after the last round, before a metric row aligns the ranks."""

    def on_round(self, context):
        self.state = {name: x.clone() for name, x in tensors(context.learner).items()}


class Uneven(gym.vector.VectorWrapper):
    """It spends a step on each reset, and its episodes are longer on rank 1."""

    def __init__(self):
        length = 2 + 20 * Ranks.current().rank
        super().__init__(
            gym.vector.SyncVectorEnv([lambda: Chain(gym.spaces.Discrete(2), length)] * 2)
        )

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class Once:
    """On rank 1 alone, at one step: stop, send itself a signal, or die the first time."""

    def __init__(self, what, step=150):
        self.what, self.step = what, step

    def on_round(self, context):
        if context.rank and context.step == self.step:
            if self.what == "stop":
                context.stop()
            elif self.what != signal.SIGKILL or os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), self.what)


def killer():
    return Once(signal.SIGKILL, 250)


RUNS = {
    "ppo": {"target_kl": 0.002, "epochs": 4},
    "trpo": {},
    "sac": {"normalize_reward": True},
    "rainbow": {},
    "crossq": {},
    "iql": {},
}
STORED = {"steps": 300, "eval_every": 100, "eval_episodes": 1, "eval_max_steps": 9, "log_every": 70}


def main(folder):
    torch.set_num_threads(1)
    rank, seen = Ranks.join(60).rank, {}
    for name, backend in HALVES:
        seen[name, backend] = update_on(name, backend, slice(rank, None, 2))
    for name, options in RUNS.items():
        watch, algorithm = Watch(), small(name, normalize_obs=True, **options)
        steps = {"on_policy": 512, "off_policy": 120, "offline": 20}[algorithm.family]
        settings = {**QUIET, "steps": steps, "log_every": steps, "callbacks": [watch]}
        run = canter.train(algorithm, **inputs(name), **settings, compile=False)
        seen[name] = {"before": watch.state, "after": tensors(run.learner), "metrics": run.metrics}
    run = canter.train(small("ppo", batch_size=8), Uneven, steps=256, **QUIET, compile=False)
    seen["uneven"] = tensors(run.learner)
    observed = torch.tensor(np.random.default_rng(rank).normal(rank, 2, (10 + 20 * rank, 3)))
    learner = canter.PPO().build(CONTINUOUS)
    flags = torch.ones(len(observed), 1, dtype=torch.bool)
    reward = observed[:, :1]
    learner.normalization._take([Chunk((observed,), reward, flags, flags, flags, reward)])
    seen["moments"] = observed, tensors(learner.policy.prepare)
    for overlap in (False, True):
        algorithm = small("dqn", prioritized=True, buffer_size=50, normalize_obs=True)
        settings = {**QUIET, **STORED, "overlap": overlap, "compile": False}
        canter.train(algorithm, "CartPole-v1", out=folder / f"whole-{overlap}", **settings)
        parts, callbacks = (
            folder / f"parts-{overlap}",
            [Once(signal.SIGTERM if overlap else "stop")],
        )
        train = partial(canter.train, algorithm, "CartPole-v1", out=parts, callbacks=callbacks)
        run = until_signalled(train, **settings) if overlap else train(**settings)
        seen["stopped", overlap] = run.status, run.steps
        canter.resume(parts, callbacks=[])
    for key, lr, out in (("refusal", 0.1 * rank, None), ("apart", 0, folder / str(rank))):
        try:
            canter.train(small("ppo", lr=lr), "CartPole-v1", out=out, **QUIET)
        except canter.UsageError as error:
            seen[key] = str(error)
    torch.save(seen, folder / f"rank-{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
