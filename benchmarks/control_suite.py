"""A small XQC beside default SAC on DeepMind Control, after 100,000 simulator steps.

    pip install '.[dm-control]'
    python benchmarks/control_suite.py [--only cheetah] [--labels xqc] [--seeds 0 1] [--show]

Each action is held for two steps. Each run has one thread and one row of the results, and runs that
are there already are not repeated. Time is the CPU time of training, with its compiling.
"""

import argparse
import statistics

from peers.summary import markdown
from records import RESULTS, Records, sweep_rows

import canter
from canter.core.limits import cores

TASKS = (
    *("cartpole-swingup", "cheetah-run", "walker-walk"),
    *("finger-spin", "reacher-hard", "quadruped-walk"),
)
SMALL = (128, 128, 128)
ALGORITHMS = {
    "xqc": canter.XQC(hidden=SMALL, critic_hidden=SMALL, updates_per_step=1, lr=6e-4),
    "sac": canter.SAC(),
}
SETTINGS = {"steps": 50_000, "action_repeat": 2, "eval_every": 0, "eval_episodes": 10}
RECORDS = Records(RESULTS / "control_suite.csv")


def env_of(task: str) -> str:
    return f"dm_control/{task}-v0"


def row(task: str) -> dict[str, str]:
    cells = {"task": task}
    for label in ALGORITHMS:
        rows = RECORDS.rows(label, env_of(task))
        cells[f"{label}, by seed"] = ", ".join(f"{each.score:.0f}" for each in rows)
        seconds = [each.seconds for each in rows]
        cells[f"{label}, seconds"] = f"{statistics.median(seconds):.0f}" if rows else ""
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", default=[""], metavar="TEXT", help="parts of the tasks' names")
    add("--labels", nargs="+", default=list(ALGORITHMS), choices=ALGORITHMS)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--jobs", type=int, default=cores(), help="runs at once")
    add("--out", default="runs/control_suite", help="where the runs' folders go")
    add("--show", action="store_true", help="train nothing, and show the results so far")
    arguments = parser.parse_args()
    tasks = [task for task in TASKS if any(text in task for text in arguments.only)]
    for task in [] if arguments.show else tasks:
        for label in arguments.labels:
            if seeds := RECORDS.missing(label, env_of(task), arguments.seeds):
                where = {"out": f"{arguments.out}/{task}", "jobs": arguments.jobs}
                given = label, ALGORITHMS[label], env_of(task), seeds, None
                for rows in sweep_rows(*given, **SETTINGS, **where):
                    RECORDS.add(rows)
    print(markdown([row(task) for task in tasks]))


if __name__ == "__main__":
    main()
