"""The workloads on Canter."""

from typing import Any

import canter
from peers import workloads
from peers.workloads import Stopwatch, Workload

UNWATCHED = {"device": "cpu", "eval_every": 0, "eval_episodes": 0, "progress": False}


def algorithm(workload: Workload) -> Any:
    options: dict[str, Any] = {
        "lr": workloads.LR,
        "hidden": workload.hidden,
        "batch_size": workload.batch_size,
        "normalize_obs": False,
        "normalize_reward": False,
    }
    if workload.algorithm == "ppo":
        options.update(
            rollout_steps=workload.rollout_steps,
            epochs=workload.epochs,
            max_grad_norm=workloads.MAX_GRAD_NORM,
            standardize_over="batch",
        )
    else:
        options.update(
            buffer_size=workload.buffer_size,
            learning_starts=workloads.LEARNING_STARTS,
            random_steps=workloads.LEARNING_STARTS,
            update_every=workload.update_every,
            updates_per_step=workload.updates_per_step,
        )
    if workload.algorithm == "dqn":
        options.update(
            loss="huber",
            max_grad_norm=10,
            double=False,
            dueling=False,
            epsilon=workloads.EPSILON,
            target_every=workloads.TARGET_EVERY,
        )
    if workload.algorithm == "td3":
        options.update(noise=workloads.ACTION_NOISE)
    return getattr(canter, workload.algorithm.upper())(**options)


def train(workload: Workload, **settings: Any) -> canter.Run:
    settings = {"env": workload.env, "steps": workloads.ENDLESS, "compile": True, **settings}
    return canter.train(algorithm(workload), n_envs=workload.n_envs, **UNWATCHED | settings)


def run(workload: Workload, stopwatch: Stopwatch, threads: int | None, **settings: Any) -> int:
    """Train until the stopwatch has its reading. Returns the number of trained weights."""

    class Timing:
        def on_round(self, context: Any) -> None:
            if stopwatch.finished(context.step, lambda: int(context.learner.engine.updates)):
                context.stop()

    learner = train(workload, threads=threads, callbacks=[Timing()], **settings).learner
    weights = sum(weight.numel() for weight in learner.parameters() if weight.requires_grad)
    # SAC also learns its entropy weight, which no library's count includes.
    return weights - (workload.algorithm == "sac")
