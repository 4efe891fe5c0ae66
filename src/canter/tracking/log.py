"""A run's record of metrics, episodes and scores, which a checkpoint can rewind."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.core.errors import first_line, notice
from canter.core.protocols import Logger, State
from canter.core.scores import Score
from canter.tracking.folder import RunFolder
from canter.tracking.tables import Table, read_metrics, text_field

METRIC_COLUMNS = ("step", "name", "value")
EPISODE_COLUMNS = ("step", "env", "return", "length")
SCORE_COLUMNS = ("step", "seed", "return", "length")
_MAX_PENDING = 4096


class RunLog:
    """Writes the folder's CSV files and passes metrics on to the loggers.

    With no folder it keeps the metrics in memory, and nothing else.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        loggers: Sequence[Logger] = (),
        info_keys: Sequence[str] = (),
    ) -> None:
        self._folder = folder
        self._loggers = list(loggers)
        self._active: list[Logger] = []
        """The loggers that have started, and so are to be closed."""
        self._reported: set[int] = set()
        self._info_keys = tuple(dict.fromkeys(("is_success", *info_keys)))
        self._keys = dict.fromkeys(self._info_keys, "")
        """The further columns of episodes, and each one's cell where an episode lacks it."""
        self._memory: dict[str, tuple[array[int], array[float]]] = {}
        self._tables: dict[str, Table] = {}
        if folder is not None:
            extra = [*map(info_column, self._info_keys)]
            self._tables = {
                "metrics": Table(folder.metrics, METRIC_COLUMNS),
                "episodes": Table(folder.episodes, (*EPISODE_COLUMNS, *extra)),
                "evaluations": Table(folder.evaluations, SCORE_COLUMNS),
                "scores": Table(folder.scores, ("policy", *SCORE_COLUMNS, *extra)),
            }

    def start(self, config: dict[str, Any], step: int) -> None:
        """Create the files that are missing and start the loggers. It may follow ``close``."""
        self.flush()
        self._active = [log for log in self._loggers if self._call(log, "start", config, step)]

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record values at ``step``, which may lie before that of an earlier call."""
        step, values = int(step), {name: float(value) for name, value in metrics.items()}
        if not values:
            return
        for name, value in values.items():
            self._record(step, name, value)
        self.flush()
        for logger in self._active:
            self._call(logger, "log", step, dict(values))

    def episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        """Record the training episodes that ended at ``step``."""
        if not self._tables:
            return
        table = self._tables["episodes"]
        for episode in episodes:
            if any(key not in self._keys for key in episode.summed):
                self._keys = _with_sums(self._keys, [episode])
                table.resize([*EPISODE_COLUMNS, *map(info_column, self._keys)])
            extra = _info_cells(episode, self._keys)
            table.pending.append(
                f"{step},{episode.env},{float(episode.total_reward)!r},{episode.length}{extra}\n"
            )
        if len(table.pending) >= _MAX_PENDING:
            table.flush()

    def evaluation(self, score: Score) -> None:
        """Record the episodes of a periodic evaluation. Its summary goes through ``metrics``."""
        if self._tables:
            self._tables["evaluations"].pending.extend(_score_lines(score, {}))
            self._tables["evaluations"].flush()

    def final(self, last: Score, best: Score, trained: bool = True) -> None:
        """Record the held-out scores. Unless it has ``trained``, those of this step are kept."""
        if not self._tables:
            return
        table = self._tables["scores"]
        keys = dict.fromkeys(self._info_keys, "") | self._keys
        keys = _with_sums(keys, [*last.episodes, *best.episodes])
        named = (("last", last), ("best", best))
        lines = [f"{name},{line}" for name, score in named for line in _score_lines(score, keys)]
        if trained or not (stored := table.read()).startswith(f"last,{last.step},"):
            table.replace(lines, ["policy", *SCORE_COLUMNS, *map(info_column, keys)])
        elif stored != "".join(lines):
            notice(
                f"the run's policy now scores {last.mean:.4g}, which is not what {table.path} "
                "holds, so the env or the machine has changed. That file is kept. To train again, "
                "set if_exists to 'overwrite'."
            )

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's ``(step, value)`` pairs, in the order logged."""
        if self._folder is None:
            return {name: list(zip(*pair, strict=True)) for name, pair in self._memory.items()}
        history: dict[str, list[tuple[int, float]]] = {}
        for step, name, value in read_metrics(self._folder.metrics):
            history.setdefault(name, []).append((step, value))
        return history

    def flush(self) -> None:
        for table in self._tables.values():
            table.flush()

    def close(self) -> None:
        """Write what is pending, and close the loggers even if that fails."""
        active, self._active = self._active, []
        try:
            for table in self._tables.values():
                if table.pending:
                    table.flush()
        finally:
            for logger in active:
                self._call(logger, "close")

    def state_dict(self) -> State:
        """The length of each file, once all of it is on disk; with no folder, the metrics."""
        # The final scores are replaced and not added to, so a length means nothing for them.
        positions = {name: table.sync() for name, table in self._tables.items() if name != "scores"}
        memory = {
            name: {"steps": np.array(steps, np.int64), "values": np.array(values, np.float64)}
            for name, (steps, values) in self._memory.items()
        }
        return {"positions": positions, "memory": memory, "keys": [*map(list, self._keys.items())]}

    def load_state_dict(self, state: State | None) -> None:
        """Forget all that was logged after ``state`` was taken; with ``None``, everything."""
        positions, memory = (state["positions"], state["memory"]) if state else ({}, {})
        self._keys = dict((state or {}).get("keys") or dict.fromkeys(self._info_keys, ""))
        if self._tables:
            self._tables["episodes"].pending.clear()
            if not state or "keys" in state:  # a position is one in the file as it was then
                self._tables["episodes"].resize([*EPISODE_COLUMNS, *map(info_column, self._keys)])
        for name, table in self._tables.items():
            if name in positions:
                table.cut(positions[name])
            elif not positions:
                table.replace()
        self._memory = {}
        for name, stored in memory.items():
            for step, value in zip(*(stored[k].tolist() for k in ("steps", "values")), strict=True):
                self._record(step, name, value)
        self.flush()

    def _record(self, step: int, name: str, value: float) -> None:
        if self._tables:
            self._tables["metrics"].pending.append(f"{step},{text_field(name)},{value!r}\n")
            return
        if name not in self._memory:
            self._memory[name] = (array("q"), array("d"))
        steps, values = self._memory[name]
        steps.append(step)
        values.append(value)

    def _call(self, logger: Logger, method: str, *arguments: Any) -> bool:
        """Whether the call went well, or was not needed. No logger's failure may end a run."""
        try:
            if hasattr(logger, method):
                getattr(logger, method)(*arguments)
        except Exception as error:
            if id(logger) not in self._reported:
                self._reported.add(id(logger))
                notice(
                    f"the logger {type(logger).__name__} failed in {method}() "
                    f"({first_line(error)}), so it may lack metrics. The run goes on."
                )
            return False
        return True


def info_column(key: str) -> str:
    return f"info/{key}" if key in ("policy", *SCORE_COLUMNS, *EPISODE_COLUMNS) else key


def _with_sums(keys: dict[str, str], episodes: Sequence[Episode]) -> dict[str, str]:
    return keys | {key: "0.0" for episode in episodes for key in episode.summed}


def _info_cells(episode: Episode, keys: Mapping[str, str]) -> str:
    info = episode.info
    return "".join(f",{float(info[key]) if key in info else keys[key]}" for key in keys)


def _score_lines(score: Score, keys: Mapping[str, str]) -> list[str]:
    return [
        f"{score.step},{'' if e.seed is None else e.seed},{float(e.total_reward)!r},{e.length}"
        f"{_info_cells(e, keys)}\n"
        for e in score.episodes
    ]
