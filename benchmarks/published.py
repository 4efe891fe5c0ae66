"""Does Canter reach the scores that others have published?

python benchmarks/published.py [--parts ppo sb3 control ...] [--only sac:Hopper-v5 ...]

Trains the runs that the files in --results lack, and prints each part's table. To make them all
again, name an empty folder there.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import auto_cells
import auto_tables
import entity_cells
import memory_cells
import published_cells
import published_tables
import signal_cells
from published_cells import PACKAGES, Cell
from records import RESULTS, Records

import canter
from canter.core.errors import require

PARTS = {
    part: (getattr(published_cells, part), getattr(published_tables, part))
    for part in ("ppo", "ant", "sb3", "presets", "defaults")
}
PARTS |= {
    part: (getattr(auto_cells, part), getattr(auto_tables, part, auto_tables.by_env))
    for part in ("control", "xqc", "locomotion", "minatar", "pixels", "own")
}
PARTS |= {
    cells.__name__: (cells, partial(auto_tables.by_env, decimals=2))
    for cells in (
        *(memory_cells.pendulum, memory_cells.popgym, memory_cells.cue),
        *(entity_cells.route, entity_cells.minigrid),
    )
}
PARTS |= {
    cells.__name__: (cells, partial(auto_tables.by_kind, kinds))
    for cells, kinds in {entity_cells.dispatch: entity_cells.SLOTS, **signal_cells.KINDS}.items()
}
PEERS = {**PACKAGES, auto_cells.with_sb3_defaults: "stable_baselines3"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="the tables to make")
    add("--only", nargs="+", metavar="LABEL:ENV", help="the rows to make, as sb3-sac:Hopper-v5")
    add("--seeds", nargs="+", type=int, help="train only these of a row's seeds")
    add("--results", type=Path, default=RESULTS, help="the folder of per-seed files")
    add("--out", type=Path, help="the run folders; by default runs/published, or in --results")
    add("--device", default="cpu")
    add("--jobs", type=int, default=1, help="Canter's runs at once")
    add("--show", action="store_true", help="train nothing")
    add("--figures", type=Path, metavar="FOLDER", help="draw the curves there")
    arguments = parser.parse_args()
    cells = [cell for part in arguments.parts for cell in PARTS[part][0]()]
    names = {cell.name for cell in cells}
    if strange := set(arguments.only or ()) - names:
        parser.error(f"there is no {min(strange)}. Choose from {', '.join(sorted(names))}.")
    seeds = {x for cell in cells if cell.name in (arguments.only or names) for x in cell.seeds}
    if strange := set(arguments.seeds or ()) - seeds:
        parser.error(f"no such row has seed {min(strange)}. Choose from {sorted(seeds)}.")
    if arguments.show and not any(arguments.results.glob("published_*.csv")):
        parser.error(f"{arguments.results} holds no results. Leave out --show to make them.")
    # A sweep reuses the runs that it finds, so each folder of results has runs of its own.
    is_stored = arguments.results.resolve() == RESULTS.resolve()
    arguments.out = arguments.out or Path("runs/published" if is_stored else arguments.results)
    return arguments


def check_installed(cells: Sequence[Cell], figures: bool) -> None:
    """What is missing ends the command now, and not after hours of other runs."""
    peers = {PEERS[cell.train] for cell in cells if cell.train in PEERS}
    if absent := sorted(name for name in peers if not find_spec(name)):
        sys.exit(f"The peers' runs need: pip install {' '.join(absent)}")
    try:
        if figures:
            require("matplotlib", "report")
        for env in sorted({cell.env for cell in cells}):
            canter.make_envs(env, 1).close()
    except canter.CanterError as error:
        sys.exit(str(error))


def main() -> None:
    arguments = parse()
    files = {part: Records(arguments.results / f"published_{part}.csv") for part in arguments.parts}
    cells = {
        part: [cell for cell in PARTS[part][0]() if cell.name in (arguments.only or [cell.name])]
        for part in files
    }
    lacking = []
    for part, records in () if arguments.show else files.items():
        for cell in cells[part]:
            wanted = [seed for seed in cell.seeds if seed in (arguments.seeds or cell.seeds)]
            if seeds := records.missing(cell.label, cell.env, wanted):
                lacking.append((part, cell, seeds))
    check_installed([cell for _, cell, _ in lacking], bool(arguments.figures))
    if not (lacking or arguments.show):
        print(f"{arguments.results} lacks none of these runs. --results NEW makes them again.\n")
    for part, cell, seeds in lacking:
        where = {"out": arguments.out / part, "device": arguments.device, "jobs": arguments.jobs}
        for rows in cell.train(cell, seeds, **where):
            files[part].add(rows)
    for part, records in files.items():
        all_cells, table = PARTS[part]
        if ran := [cell for cell in cells[part] if records.rows(cell.label, cell.env)]:
            print(f"{part}:\n\n{table(records, ran)}\n")
        if arguments.figures and records.path.exists():
            from published_figures import draw

            draw(part, records, list(all_cells()), arguments.figures)


if __name__ == "__main__":
    main()
