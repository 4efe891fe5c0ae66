"""The speed benchmark's readings, as tables and as a chart."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peers.workloads import WORKLOADS, Workload

LIBRARIES = {
    "canter": ("Canter", "canter"),
    "sb3": ("SB3", "stable-baselines3"),
    "sbx": ("SBX", "sbx-rl"),
    "tianshou": ("Tianshou", "tianshou"),
}
"""Each library's title, and the name that it is installed under."""
MEMORY_TARGET = 1.25

Reading = dict[str, Any]


def medians(readings: list[Reading], key: str) -> Iterator[tuple[Workload, dict[str, float]]]:
    for workload in WORKLOADS:
        values: dict[str, list[float]] = {}
        for reading in readings:
            if reading["workload"] == workload.name and key in reading:
                values.setdefault(reading["library"], []).append(reading[key])
        if values:
            yield workload, {name: statistics.median(each) for name, each in values.items()}


def title(workload: Workload) -> str:
    return f"{workload.algorithm.upper()} {workload.env}"


def markdown(rows: list[dict[str, str]]) -> str:
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header, ["---"] + ["---:"] * (len(header) - 1)]
    lines += [[row.get(name, "") for name in header] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(readings: list[Reading]) -> str:
    """Steps a second with each ratio's target in brackets, and then peak memory in MB."""

    def figures(workload: Workload, values: dict[str, float], unit: float) -> dict[str, str]:
        shown = {LIBRARIES[x][0]: f"{values[x] / unit:,.0f}" for x in LIBRARIES if x in values}
        return {"workload": title(workload), **shown}

    def judged(ratio: float, target: float, met: bool) -> str:
        return f"{ratio:.2f} ({target:g}{'' if met else ', missed'})"

    speeds, sizes = [], []
    for workload, speed in medians(readings, "speed"):
        speeds.append(row := figures(workload, speed, 1))
        if {"canter", "sb3"} <= speed.keys():
            fastest = max(speed[name] for name in speed.keys() - {"canter", "limit"})
            peers = {"× SB3": speed["sb3"], "× fastest": fastest}
            for (name, peer), target in zip(peers.items(), workload.targets, strict=True):
                row[name] = judged(speed["canter"] / peer, target, speed["canter"] >= target * peer)
        row["limit"] = f"{speed['limit']:,.0f}"
        if "canter" in speed:
            row["share"] = f"{speed['canter'] / speed['limit']:.0%}"
    for workload, memory in medians(readings, "memory"):
        sizes.append(row := figures(workload, memory, 1e6))
        if {"canter", "sb3"} <= memory.keys():
            ratio = memory["canter"] / memory["sb3"]
            row["× SB3"] = judged(ratio, MEMORY_TARGET, ratio <= MEMORY_TARGET)
    return f"{markdown(speeds)}\n\n{markdown(sizes)}"


def chart(readings: list[Reading], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(2, 4, sharey=True).flat
    for axes, (workload, speed) in zip(panels, medians(readings, "speed"), strict=False):
        names = [name for name in reversed(LIBRARIES) if name in speed]
        colors = ["#0072b2" if name == "canter" else "#a6a6a6" for name in names]
        bars = axes.barh([LIBRARIES[x][0] for x in names], [speed[x] for x in names], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set_title(title(workload), fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.3 * max(speed[x] for x in names)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("env steps a second", fontsize=10)
    figure.savefig(path, dpi=100)
