"""Readings in a file, as tables and as a chart."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from peers.turns import Reading
from peers.workloads import WORKLOADS, Workload

LIBRARIES = {
    "canter": ("Canter", "canter"),
    "canter-bf16": ("Canter, bf16", "canter"),
    "sb3": ("SB3", "stable-baselines3"),
    "sbx": ("SBX", "sbx-rl"),
    "tianshou": ("Tianshou", "tianshou"),
    "rejax": ("Rejax", "rejax"),
}
"""Each library's title, and the name that it is installed under."""


def keep(file: Path | None, readings: list[Reading], packages: Sequence[str] = ()) -> None:
    """They replace the file's readings of their workloads, and its versions and hardware."""
    from canter.tracking.origins import provenance, versions

    if file:
        record, again = provenance(), {reading["workload"] for reading in readings}
        record["versions"] |= versions(packages)
        earlier = json.loads(file.read_text())["readings"] if file.exists() else []
        record["readings"] = [x for x in earlier if x["workload"] not in again] + readings
        file.write_text(json.dumps(record, indent=1) + "\n")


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
    """Steps a second, and then peak memory in MB. Beside a ratio is its range over the turns."""

    def figures(workload: Workload, values: dict[str, float], unit: float) -> dict[str, str]:
        shown = {
            LIBRARIES[x][0]: f"{values[x] / unit:,.0f}" if x in values else "" for x in present
        }
        return {"workload": title(workload), **shown}

    def speeds_of(workload: Workload, library: str) -> list[float]:
        wanted = workload.name, library
        return [x["speed"] for x in readings if (x["workload"], x["library"]) == wanted]

    def ratio(workload: Workload, speed: dict[str, float], peer: str) -> str:
        if not {"canter", peer} <= speed.keys():
            return ""
        pairs = zip(speeds_of(workload, "canter"), speeds_of(workload, peer), strict=False)
        turns = [ours / theirs for ours, theirs in pairs]
        return f"{speed['canter'] / speed[peer]:.3g} ({min(turns):.3g} to {max(turns):.3g})"

    present = [x for x in LIBRARIES if any(reading["library"] == x for reading in readings)]
    peers = [library for library in present if not library.startswith("canter")]
    speeds, sizes = [], []
    for workload, speed in medians(readings, "speed"):
        speeds.append(row := figures(workload, speed, 1))
        row |= {f"× {LIBRARIES[peer][0]}": ratio(workload, speed, peer) for peer in peers}
        row["limit"] = f"{speed['limit']:,.0f}"
        if "canter" in speed:
            row["share"] = f"{speed['canter'] / speed['limit']:.0%}"
    for workload, memory in medians(readings, "memory"):
        sizes.append(row := figures(workload, memory, 1e6))
        if {"canter", "sb3"} <= memory.keys():
            row["× SB3"] = f"{memory['canter'] / memory['sb3']:.2f}"
    return f"{markdown(speeds)}\n\n{markdown(sizes)}"


def chart(readings: list[Reading], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = list(medians(readings, "speed"))
    lines = -(-len(rows) // 4)
    figure = Figure(figsize=(10, 0.4 + 1.3 * lines), layout="constrained")
    for place, (workload, speed) in enumerate(rows, 1):
        axes = figure.add_subplot(lines, 4, place)
        names = [name for name in reversed(LIBRARIES) if name in speed]
        colors = ["#0072b2" if "canter" in name else "#a6a6a6" for name in names]
        bars = axes.barh([LIBRARIES[x][0] for x in names], [speed[x] for x in names], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set_title(title(workload), fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.45 * max(speed[x] for x in names)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("env steps a second", fontsize=10)
    figure.savefig(path, dpi=100)
