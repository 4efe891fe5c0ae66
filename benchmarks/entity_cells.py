"""What is trained for the tables of docs/entities.md and docs/text.md."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from auto_cells import by_rule
from entity_tasks import Dispatch, fewest_roads, tuned_atcs
from published_cells import ONCE, THREE, Cell, Runs, ours
from records import Row

import canter

EPISODES = 500
SLOTS = {"final": "12 slots", "twice": "24 slots"}


def dispatch() -> Iterator[Cell]:
    env, settings = "entity_tasks:Dispatch", {"steps": 300_000, **ONCE, "eval_episodes": EPISODES}
    jobs = {"entities": [canter.Entities("jobs", present="present", picked_by="job")]}
    yield Cell("entities", "ppo", env, THREE, settings | jobs, also_on_more_slots)
    yield Cell("plain", "ppo", env, THREE, settings, ours)
    yield Cell("rule", None, env, range(1), {}, by_tuned_rule)


def also_on_more_slots(cell: Cell, seeds: Sequence[int], out: Path, **where: Any) -> Runs:
    for rows in ours(cell, seeds, out=out, **where):
        (folder,) = out.glob(f"{cell.label}/*/seed-{rows[0].seed}")
        score = canter.evaluate(canter.load(folder), Dispatch(24), EPISODES)
        yield [*rows, rows[-1]._replace(kind="twice", score=score.mean)]


def by_tuned_rule(cell: Cell, seeds: Sequence[int], **_: Any) -> Runs:
    scores = {
        kind: canter.evaluate(tuned_atcs(slots), Dispatch(slots), EPISODES).mean
        for kind, slots in (("final", 12), ("twice", 24))
    }
    yield [Row(cell.label, cell.env, seeds[0], kind, 0, x) for kind, x in scores.items()]


def route() -> Iterator[Cell]:
    env, settings = "entity_tasks:Route", {"steps": 100_000, **ONCE, "eval_episodes": EPISODES}
    nodes = {"entities": [canter.Entities(picked_by="action", max_edges=17)]}
    yield Cell("ppo", "ppo", env, THREE, settings | nodes, ours)
    yield Cell("fewest-roads", fewest_roads, env, range(1), settings, by_rule)
    yield Cell("ppo", "ppo", "entity_tasks:RouteAsMatrix", THREE, settings, ours)


def minigrid() -> Iterator[Cell]:
    env, settings = "MiniGrid-DoorKey-5x5-v0", {"steps": 200_000, **ONCE}
    yield Cell("ppo", "ppo", env, THREE, settings, ours)
    yield Cell("as-pixels", canter.PPO(preprocessing="basic"), env, THREE, settings, ours)
    env, settings = "MiniGrid-Fetch-5x5-N2-v0", {"steps": 300_000, **ONCE}
    yield Cell("ppo", "ppo", env, THREE, settings, ours)
    seen = dict.fromkeys(("actor_keys", "critic_keys"), ("direction", "image"))
    yield Cell("no-mission", canter.PPO(**seen), env, THREE, settings, ours)
