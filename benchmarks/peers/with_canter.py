"""The workloads on Canter."""

from collections.abc import Callable
from typing import Any

import canter
from canter.core.limits import cores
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
            activation=workload.activation,
            entropy_coef=workload.entropy_coef,
            value_clip=workload.value_clip,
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


def train_until(
    workload: Workload, done: Callable[[Any], bool], every: int, **settings: Any
) -> Any:
    """``done`` gets the context with each row of metrics. ``on_round`` would slow short rounds."""

    class Watching:
        def on_start(self, context: Any) -> None:
            self.context = context

        def log(self, step: int, metrics: Any) -> None:
            if done(self.context):
                self.context.stop()

    watching = Watching()
    return train(workload, callbacks=[watching], loggers=[watching], log_every=every, **settings)


def train_seeds(workload: Workload, steps: int, seeds: int, episodes: int) -> list[float]:
    """Whole runs, as a sweep into the working folder if there are several. Returns their scores."""
    task = algorithm(workload), workload.env
    settings = {"steps": steps, "n_envs": workload.n_envs, "compile": True, **UNWATCHED}
    settings["eval_episodes"] = episodes
    if seeds == 1:
        return [canter.train(*task, **settings).score.mean]
    swept = canter.sweep(*task, seeds=seeds, jobs=cores(), out="runs", **settings)
    if swept.failed:
        raise RuntimeError(swept)
    return [*canter.report(swept.path).scores[workload.env][workload.algorithm].values()]


def run(workload: Workload, stopwatch: Stopwatch, threads: int | None, **settings: Any) -> int:
    """Train until the stopwatch has its reading. Returns the number of trained weights."""

    def done(context: Any) -> bool:
        return stopwatch.finished(context.step, lambda: int(context.learner.engine.updates))

    learner = train_until(
        workload, done, workload.report_every, threads=threads, **settings
    ).learner
    weights = sum(weight.numel() for weight in learner.parameters() if weight.requires_grad)
    # SAC also learns its entropy weight, which no library's count includes.
    return weights - (workload.algorithm == "sac")
