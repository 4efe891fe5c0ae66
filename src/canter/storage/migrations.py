"""Everything that brings what an earlier release stored up to today's formats.

Version 2 of policies and configs added options whose defaults are not what version 1 did. Reading
version 1 spells out what it did, so a stored policy acts, and a stored run goes on, as it began.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

POLICY_VERSION = 2
CONFIG_VERSION = 2
CHECKPOINT_VERSION = 2

_ENGINE = re.compile(r"(^|\.)engine\._extra_state$")
_ADDED_IN_2: dict[str, dict[str, Any]] = {
    "normalize_obs": {"preprocessing": "basic"},
    "buffer_size": {"reward_scaling": "return"},
    "dual_clip": {"standardize_over": "batch", "advantage_floor": 0.0},
    "quantiles": {"match_mean": False},
    "tau": {"normalize_reward": False},
    "n_critics": {"share_encoder": False},
}
"""Beside each of version 1's options, the new ones, with the values that do what it did."""
_REDEFAULTED_IN_2: dict[str, tuple[Any, ...]] = {
    **{name: (x,) for added in _ADDED_IN_2.values() for name, x in added.items()},
    **dict.fromkeys(("normalize_obs", "normalize_reward"), (False, True)),
    "loss": ("huber",),
    "max_grad_norm": (10.0,),
    "importance_exponent": ("Linear(0.4, 1.0)",),
    "batch_size": (64,),
    "target_every": (250,),
}
"""Options whose default or preset changed, with the values that version 1 gave them."""
SETTINGS_IN_1: dict[str, Any] = {name: [] for name in ("step_keys", "entities", "rewards")} | {
    "agent_id": False,
    "env_reward": 1.0,
}
"""Settings that version 1 lacked, with the values that leave a run as it was."""
_DATA_IN_1: dict[str, dict[str, Any]] = {
    "done": {"terminated": "done"},
    "next_obs": {"next_obs": []},
    "mask": {"mask": True},
}
"""For each doubt about a log, the options of ``Dataset.load`` that read it as version 1 did."""


def migrate(kind: str, version: int, tree: Any) -> Any:
    """The contents of a tensor file of that kind and version, as today's."""
    if kind == "policy" and version == 1 and isinstance(tree, dict):
        for player in [role["player"] for role in tree.get("roles", ())] or [tree]:
            if isinstance(player, dict) and "description" in player:
                player["description"]["preprocessing"] = "basic"
    if kind == "checkpoint" and version == 1 and "learner" in tree["state"]:
        tree["state"] = _with_one_loop(tree["state"])
    return tree


def _with_one_loop(state: dict[str, Any]) -> dict[str, Any]:
    """In version 1, one agent, overlap and games each had a collector that held the buffers."""
    collector = state.pop("collector") or {}
    trainees = [{"updates": state.pop("updates", 0), "writer": collector.pop("buffer", None)}]
    if students := collector.pop("students", None):
        trainees = [
            {"updates": mark[0], "writer": each if "held" in each else each["buffer"]}
            for each, mark in zip(students, state.pop("marks"), strict=True)
        ]
        behaviours = [x for each in students for x in each.get("behaviours") or [each["behaviour"]]]
        # A move that the envs had yet to take is among those held.
        collector["learning"] = [{"behaviour": x, "acting": None} for x in behaviours]
    updates = [x["counts"]["updates"] for k, x in state["learner"].items() if _ENGINE.search(k)]
    return {
        "learned": any(updates),
        "loop": {"collector": collector.get("actor", collector), "trainees": trainees},
        "evaluation": state.pop("scoreboard"),
        "round": {"episodes": state.pop("ended"), "extras": []},
        "metrics": {**state.pop("meter"), "unpooled": (state.pop("pool") or {}).get("held", [])},
        **state,
    }


def migrate_config(table: Mapping[str, Any], version: int) -> dict[str, Any]:
    """A config's table, with each algorithm's options as today's."""
    table = dict(table)
    if "algorithm" in table:
        table["algorithm"] = _migrate_options(table["algorithm"], version)
    if isinstance(players := table.get("policies"), dict):
        table["policies"] = {key: _migrate_options(x, version) for key, x in players.items()}
    return table


def redefaulted_since(version: int) -> dict[str, tuple[Any, ...]]:
    """The options that a script which leaves them out no longer gets as it did, and what it got."""
    return _REDEFAULTED_IN_2 if version == 1 else {}


def data_answers(version: int, doubts: Iterable[str]) -> dict[str, Any]:
    """What a run that began under that version took for granted about its data."""
    answers = [_DATA_IN_1.get(topic, {}) for topic in doubts if version == 1]
    return {name: x for each in answers for name, x in each.items()}


def first_version(record: Mapping[str, Any]) -> int:
    """That of the config with which a run began. Going on with it rewrites the config."""
    return record.get("first_version", record.get("config", {}).get("version", CONFIG_VERSION))


def passes_over_normalizers(record: Mapping[str, Any]) -> bool:
    """A policy of version 1 has learned from what ``NormalizeObservation`` gave it."""
    return first_version(record) > 1


def stays_traced(record: Mapping[str, Any]) -> bool:
    """A checkpoint of release 0.1 does not say which steps could not be compiled, so none is."""
    return record.get("backend") == "traced" and "compiler" not in record.get("provenance", {})


def game_findings(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a run knows of its game. Version 1 took any agents for one team, with one score."""
    unasked: dict[str, Any] = {"teams": None, "rivalry": {"sides": [], "usual": None}}
    return record.get("game", unasked if record else {})


def with_shared_states(writer: dict[str, Any], places: Sequence[int]) -> dict[str, Any]:
    """MAPPO's part of a checkpoint. In version 1, each row held the leaves ``places`` in full."""
    if "states" in (buffer := writer["buffer"]):
        return writer
    held, steps, finals = list(writer["held"]["obs"]), {**buffer["steps"]}, {**buffer["finals"]}
    states = {}
    for place, name in ((place, f"obs{place}") for place in places):
        parts = [held[place], steps[name], finals[name]]
        states[name], ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        held[place], steps[name], finals[name] = np.split(np.arange(ends[-1]), ends[:-1])
    buffer = {**buffer, "steps": steps, "finals": finals, "states": states}
    return {**writer, "held": {**writer["held"], "obs": held}, "buffer": buffer}


def with_sampler_state(module: Any, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for ``load_state_dict``. In release 0.1, offline learners had no ``Sampler``."""
    weights.setdefault(f"{prefix}_extra_state", {})


def _migrate_options(options: Any, version: int) -> Any:
    if version > 1 or not isinstance(options, dict):
        return options
    added = {k: x for old, new in _ADDED_IN_2.items() if old in options for k, x in new.items()}
    return added | options
