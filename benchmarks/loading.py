"""How the time to load a dataset grows with its size, for each format.

    python benchmarks/loading.py [--rows 10000] [--repeats 3] [--formats csv npz]

The data has Hopper's shapes and 500-step episodes. A load is timed with one pass over the
observations, so that a memory-mapped format is not credited for reading nothing. Files are in the
page cache, and the best of the repeats counts. HDF5, Parquet and Minari need the offline extra.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from canter import Dataset

FORMATS = ("folder", "npz", "hdf5", "csv", "parquet", "minari")
EPISODE = 500


def make_log(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "observations": rng.standard_normal((rows, 11), np.float32),
        "actions": rng.uniform(-1, 1, (rows, 3)).astype(np.float32),
        "rewards": rng.standard_normal(rows, np.float32),
        "terminals": (np.arange(rows) % EPISODE == EPISODE - 1) | (np.arange(rows) == rows - 1),
        "timeouts": np.zeros(rows, bool),
    }


def write(kind: str, rows: int, folder: Path) -> str:
    """Returns what ``Dataset.load`` takes."""
    log, path = make_log(rows), folder / f"{rows}.{kind}"
    names = [*(f"obs_{i}" for i in range(11)), *(f"action_{i}" for i in range(3))]
    names += ["reward", "terminated", "truncated"]
    table = np.column_stack(list(log.values()))
    if kind == "npz":
        np.savez(path, **log)
    elif kind == "hdf5":
        import h5py

        with h5py.File(path, "w") as file:
            file.update(log)
    elif kind == "csv":
        np.savetxt(path, table, "%.7g", ",", header=",".join(names), comments="")
    elif kind == "parquet":
        import pyarrow
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table(list(table.T), names=names), path)
    else:
        obs, action, reward, *flags = log.values()
        dataset = Dataset.from_arrays(obs, action, reward, None, *flags).with_next_obs()
        if kind == "minari":
            return dataset.to_minari(f"loading/rows{rows}-v0").id
        dataset.save(path)
    return str(path)


def seconds_to_load(source: str, rows: int) -> float:
    start = time.perf_counter()
    dataset = Dataset.load(source)
    for (obs,) in dataset.obs_chunks():
        obs.sum()
    seconds = time.perf_counter() - start
    assert len(dataset) == rows
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000, help="the smaller size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    sizes = options.rows, 10 * options.rows
    print(f"| format | {sizes[0]:,} rows | {sizes[1]:,} rows | ratio |\n|---|---|---|---|")
    for kind in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MINARI_DATASETS_PATH"] = folder
            sources = {rows: write(kind, rows, Path(folder)) for rows in sizes}
            small, large = (
                min(seconds_to_load(source, rows) for _ in range(options.repeats))
                for rows, source in sources.items()
            )
        print(f"| {kind} | {small * 1e3:,.1f} ms | {large * 1e3:,.1f} ms | {large / small:.1f} |")


if __name__ == "__main__":
    main()
