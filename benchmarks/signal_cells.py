"""What is trained for the tables of the pages on demonstrations, teachers, rewards and limits.

Teachers and their data are made once, with seed 0, in the folder of the runs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from published_cells import THREE, Cell, Runs, at_random
from records import Row
from signal_tasks import EitherSide

import canter
from canter import Linear

QUIET = {"threads": 1, "workers": 0, "progress": False, "if_exists": "resume"}
PPO = canter.PPO(batch_size=256, lr=Linear(1e-3, 0))
CHEETAH, HOPPER, PENDULUM = "HalfCheetah-v5", "Hopper-v5", "signal_tasks:pendulum_in_parts"
TEACHERS_STEPS = {CHEETAH: 200_000, "Pusher-v5": 60_000, HOPPER: 200_000}
Scores = Callable[..., dict[str, float]]


def scored(scores: Scores) -> Callable[..., Runs]:
    """``scores(run, folder)`` gives each kind. A setting that is a function gets that folder."""

    def runs(cell: Cell, seeds: Sequence[int], out: Path, **_: Any) -> Runs:
        shared = out.parent / "teachers"
        given = {k: x(shared) if callable(x) else x for k, x in cell.settings.items()}
        for seed in seeds:
            place = out / cell.label / cell.env.rpartition(":")[2] / f"seed-{seed}"
            settings = {"eval_every": 0, "eval_episodes": 20, **QUIET, **given}
            run = canter.train(cell.algorithm, cell.env, seed=seed, out=place, **settings)
            found = {"final": run.score.mean, **scores(run, shared)}
            yield [Row(cell.label, cell.env, seed, k, run.steps, x) for k, x in found.items()]

    return runs


plain = scored(lambda *_: {})


def teacher(env: str) -> Callable[[Path], Path]:
    def made(folder: Path) -> Path:
        sac = canter.SAC(hidden=(64, 64), lr=1e-3)
        algorithm, steps = (sac, 15_000) if env == PENDULUM else (PPO, TEACHERS_STEPS[env])
        out = folder / env.rpartition(":")[2]
        return canter.train(algorithm, env, steps=steps, eval_every=0, out=out, **QUIET).path

    return made


def episodes_of(env: str, count: int) -> Callable[[Path], Path]:
    def made(folder: Path) -> Path:
        source = teacher(env)(folder)
        if not (out := source.with_name(f"{source.name}-{count}-episodes")).exists():
            canter.record(canter.load(source), env, episodes=count, out=out)
        return out

    return made


def clone_of(env: str) -> Callable[[Path], Path]:
    def made(folder: Path) -> Path:
        data, bc = episodes_of(env, 5)(folder), canter.BC(hidden=(128, 128))
        given = {"data": data, "steps": 5000, "eval_every": 0, "out": f"{data}-clone"}
        return canter.train(bc, env, **given, **QUIET).path

    return made


def by_teacher(cell: Cell, seeds: Sequence[int], out: Path, **_: Any) -> Runs:
    score = canter.evaluate(canter.load(teacher(cell.env)(out.parent / "teachers")), cell.env, 20)
    yield [Row(cell.label, cell.env, seeds[0], "final", 0, score.mean)]


FINE_TUNING = {
    "first": "at the start",
    "lowest": "lowest",
    "half": "halfway",
    "final": "at the end",
}


def _course(run: Any, _: Path) -> dict[str, float]:
    means = [score.mean for score in run.evaluations]
    return {"first": means[0], "lowest": min(means), "half": means[len(means) // 2]}


def fine_tuning() -> Iterator[Cell]:
    for env, (name, steps) in itertools.product(
        TEACHERS_STEPS, (("ppo", 200_000), ("sac", 40_000))
    ):
        algorithm = canter.PPO() if name == "ppo" else canter.SAC(hidden=(128, 128))

        def cell(label: str, steps: int, **settings: Any) -> Cell:
            settings |= {"steps": steps, "eval_every": steps // 10, "eval_episodes": 10}
            return Cell(f"{name}-{label}", algorithm, env, THREE, settings, scored(_course))  # noqa: B023

        yield cell("from-clone", steps, init=clone_of(env))
        if env != HOPPER:
            yield cell("no-warm-up", steps // 4, init=clone_of(env), critic_warm_up=0)
            yield cell("from-scratch", 2 * steps)


def one_demonstration() -> Iterator[Cell]:
    data, bc = episodes_of(HOPPER, 1), canter.BC(hidden=(128, 128), lr=Linear(1e-3, 0))
    yield Cell("teacher", None, HOPPER, range(1), {}, by_teacher)
    yield Cell("bc", bc, HOPPER, THREE, {"data": data, "steps": 5000}, plain)
    given = {"data": data, "teacher": teacher(HOPPER), "steps": 50_000}
    yield Cell("dagger", bc, HOPPER, THREE, given, plain)
    given = {"rewards": lambda x: [canter.GAIL(data(x))], "env_reward": 0, "steps": 600_000}
    yield Cell("gail", PPO, HOPPER, THREE, given, plain)


GAIT = {"final": "return", "distance": "distance from the reference"}


def _gait(run: Any, folder: Path) -> dict[str, float]:
    """From each pose to the reference's nearest, in the reference's deviations."""
    shown = np.asarray(canter.Dataset.load(episodes_of(CHEETAH, 5)(folder)).obs[0])[:, :8]
    poses = np.asarray(canter.record(run.policy, CHEETAH, episodes=2).obs[0])[:, :8]
    scale = shown.std(0)
    return {"distance": np.mean([np.linalg.norm((shown - x) / scale, axis=1).min() for x in poses])}


def gait() -> Iterator[Cell]:
    def style(folder: Path) -> list[Any]:
        return [canter.AMP(episodes_of(CHEETAH, 5)(folder))]

    yield Cell("amp", PPO, CHEETAH, THREE, {"rewards": style, "steps": 400_000}, scored(_gait))
    yield Cell("ppo", PPO, CHEETAH, THREE, {"steps": 400_000}, scored(_gait))


def student() -> Iterator[Cell]:
    yield Cell("teacher", None, PENDULUM, range(1), {}, by_teacher)
    yield Cell("random", None, PENDULUM, range(1), {"eval_episodes": 20}, at_random)
    for memory in ("gru", None):
        bc = canter.BC(hidden=(64, 64), memory=memory, actor_keys=["angle"], lr=Linear(1e-3, 0))
        given = {"teacher": teacher(PENDULUM), "steps": 40_000}
        yield Cell(memory or "no-memory", bc, PENDULUM, THREE, given, plain)


def curiosity() -> Iterator[Cell]:
    ppo = canter.PPO(batch_size=256, epochs=4, lr=1e-3, entropy_coef=0.003)
    for label, rewards in ("e3b", [canter.E3B()]), ("plain", []):
        given = {"rewards": rewards, "n_envs": 16, "steps": 300_000, "eval_episodes": 100}
        yield Cell(label, ppo, "MiniGrid-MultiRoom-N4-S5-v0", THREE, given, plain)


SKILLS = {
    "apart": "least distance between two skills' ends",
    "spread": "spread of one skill's ends",
}


def _ends(run: Any, _: Path) -> dict[str, float]:
    episodes = canter.evaluate(run.policy, "signal_tasks:Rooms", 100, transitions=True).transitions
    skills, ends = (np.array([x["obs"][key][-1] for x in episodes]) for key in ("skill", "obs"))
    groups = [ends[skills == skill] for skill in np.unique(skills)]
    pairs = itertools.combinations([group.mean(0) for group in groups], 2)
    spread = np.mean([np.linalg.norm(group.std(0)) for group in groups])
    return {"apart": min(np.linalg.norm(a - b) for a, b in pairs), "spread": spread}


def skills() -> Iterator[Cell]:
    for label, weight in ("diayn", 1.0), ("weight-0", 0.0):
        given = {"rewards": [canter.DIAYN(skills=6, weight=weight)], "steps": 200_000}
        yield Cell(label, PPO, "signal_tasks:Rooms", THREE, given, scored(_ends))


LIMITS = {
    "final": "return",
    "cost": "cost",
    "best": "best policy's return",
    "best_cost": "its cost",
}


def _costs(run: Any, _: Path) -> dict[str, float]:
    best = {"best": run.best_score.mean, "best_cost": run.best_score.value("cost")}
    return {"cost": run.score.value("cost"), **best}


def limits() -> Iterator[Cell]:
    sac = canter.SAC(hidden=(64, 64), lr=Linear(1e-3, 0), target_entropy=-4)
    for env, name, algorithm, steps, limit in [
        ("signal_tasks:Budget", "ppo", replace(PPO, rollout_steps=512), 100_000, 0.5),
        ("signal_tasks:Budget", "sac", sac, 20_000, 0.5),
        ("signal_tasks:cheetah_with_speed_cost", "ppo", PPO, 1_000_000, 25),
    ]:
        given = {
            "steps": steps,
            "eval_every": steps // 20,
            "eval_episodes": 10,
            "step_keys": ["cost"],
        }
        yield Cell(
            name, algorithm, env, THREE, {**given, "limits": {"cost": limit}}, scored(_costs)
        )
        yield Cell(f"{name}-no-limit", algorithm, env, THREE, given, scored(_costs))


def obstacle() -> Iterator[Cell]:
    env = "signal_tasks:Obstacle"

    def data(_: Path) -> canter.Dataset:
        return canter.record(EitherSide(), env, episodes=100)

    for label, bc in ("flow", canter.BC(flow=True)), ("plain", canter.BC()):
        yield Cell(
            label, bc, env, THREE, {"data": data, "steps": 5000, "eval_episodes": 100}, plain
        )


KINDS = {fine_tuning: FINE_TUNING, gait: GAIT, skills: SKILLS, limits: LIMITS}
KINDS |= {x: {"final": "return"} for x in (one_demonstration, student, curiosity, obstacle)}
