"""Playing episodes from given seeds, each exactly once, for evaluation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from canter.core.batches import Episode
from canter.core.errors import UsageError
from canter.core.spaces import MASK_KEY, Leaves
from canter.envs.episodes.episode_envs import EpisodeEnvs, VectorRows, open_episode_envs
from canter.envs.episodes.starts import Starts
from canter.envs.faults import Fault, raised, reported
from canter.envs.kinds import is_batchable
from canter.envs.single.step_arrays import FINAL, StepArrays
from canter.envs.sources import EnvSource, as_source
from canter.envs.step_keys import StepKeys, StepSums
from canter.envs.values import ActionGuard, ObservationGuard, filler
from canter.usercode.generators import own_generators

Act = Callable[[Leaves, Any, Any], Leaves]
"""From observations, masks and which rows are active, to actions."""


class EpisodeRunner(AbstractContextManager["EpisodeRunner"]):
    """Up to ``slots`` envs, made when they are first needed.

    Where the source makes a vector env, ``spec.n_envs`` is its size, and so is the batch's.
    Without ``same_episodes``, each env goes on from whatever its last episode left in it.
    With ``keep_masks``, kept transitions include an episode's T + 1 ``masks``.
    """

    def __init__(
        self,
        source: EnvSource,
        slots: int,
        info_keys: Sequence[str] = (),
        same_episodes: bool = True,
        keep_masks: bool = False,
    ) -> None:
        if slots < 1:
            raise UsageError(f"slots is {slots}. Give at least 1.")
        self.source, self.slots = as_source(source), slots
        self._scoring = self.source.sized(slots).for_scores()
        self._info_keys = keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        self.envs = open_episode_envs(self._scoring, slots, keys)
        if is_batchable(self.envs.env(0)):
            self.slots = self.envs.width
        elif self.envs.is_vector:
            self.slots = max(slots, self.envs.width)
        self._same_episodes, self._keep_masks = same_episodes, keep_masks
        self._starts: Starts | None = None
        self.spec = self.envs.spec
        self._observations = ObservationGuard(self.spec.obs)
        self._actions = ActionGuard(self.spec.action)
        self._filler = filler(self.spec.obs, 1)
        if self.spec.mask == "obs":
            for (path, _), row in zip(self.spec.obs.named_leaves, self._filler, strict=True):
                if path.partition(".")[0] == MASK_KEY:
                    row[...] = 1

    @property
    def reward(self) -> Any:
        """[N] What the last step paid in each row that took it."""
        return self.envs.arrays.reward

    def starts(self, max_steps: int) -> Starts:
        if self._starts is None:
            with own_generators("rehearsals"):
                self._starts = Starts(self.envs, self._scoring, max_steps)
        return self._starts

    def play(
        self,
        seeds: Sequence[int],
        act: Act,
        *,
        max_steps: int,
        keep_transitions: bool = False,
        render: Callable[[Any], Any] | None = None,
        first: int = 0,
        only: int | None = None,
    ) -> list[Episode]:
        """One episode for each seed, in their order. ``render`` is shown the first of them.

        ``first`` is the position of the first in its evaluation. With ``only``, just the seed at
        that index is played, as the very episode that it would be among the others.
        """
        if len(seeds) > self.slots:
            raise UsageError(f"got {len(seeds)} seeds for {self.slots} slots. Play them in turns.")
        if max_steps < 1:
            raise UsageError(f"max_steps is {max_steps}. Give at least 1.")
        self.source.loans.announce()
        envs, starts = self.envs, self.starts(max_steps) if self._same_episodes else None
        width = 1 if starts and starts.alone else envs.width
        episodes: list[Episode] = []
        for start in range(0, len(seeds), width):
            turn = {k % self.spec.n_envs: k for k in range(start, min(start + width, len(seeds)))}
            playing = {row: k for row, k in turn.items() if only in (None, k)}
            if only is not None and playing and not envs.is_vector:
                turn = playing = {0: only}
            if not playing:
                continue
            by_row = {row: int(seeds[k]) for row, k in turn.items()}
            with own_generators("evaluation", *(by_row[row] for row in playing)):
                if starts:
                    with reported("before an evaluation episode"):
                        starts.prepare({row: first + k for row, k in playing.items()}, max_steps)
                shown = None if episodes else render
                episodes += self._play(
                    by_row, list(playing), act, max_steps, keep_transitions, shown
                )
        return episodes

    def _play(
        self,
        seeds: dict[int, int],
        played: list[int],
        act: Act,
        max_steps: int,
        keep: bool,
        render: Any,
    ) -> list[Episode]:
        envs, arrays = self.envs, self.envs.arrays
        active = np.zeros(self.spec.n_envs, bool)
        active[played] = True
        returns = np.zeros(self.spec.n_envs)
        episodes, rows, step, keys = {}, played, 0, self.source.step_keys
        sums = _Sums(envs, keys, self._info_keys, played)
        try:
            self._blank(...)
            envs.begin(seeds)
            self._blank(~active)
            self._observations.check(arrays.obs[0])
            self._render(render)
            kept = {row: _KeptSteps(arrays, row, self._keep_masks) for row in played if keep}
            while rows:
                step += 1
                mask = None if arrays.mask[0] is None else arrays.mask[0].copy()
                chosen = act(tuple(batch.copy() for batch in arrays.obs[0]), mask, active.copy())
                action = tuple(np.asarray(batch)[rows] for batch in chosen)
                action = self._actions.clean(action, len(rows))
                ended = envs.step(rows, action)
                if ended:
                    arrays.copy_rows(ended, FINAL, 0)
                self._observations.check(arrays.obs[0])
                np.add(returns, arrays.reward, out=returns, where=active)
                sums.add(rows)
                for position, row in enumerate(rows) if keep else ():
                    kept[row].add([batch[position] for batch in action], sums.latest(row))
                if rows[0] == 0:
                    self._render(render)
                over = set(ended)
                for row in rows if step == max_steps else ended:
                    capped = row not in over
                    steps = kept[row].stack(capped, bool(keys)) if keep else None
                    totals, summed = sums.end(row)
                    info = envs.summary(row) | totals
                    episodes[row] = Episode(
                        row, float(returns[row]), step, seeds[row], info, capped, steps, summed
                    )
                    active[row] = False
                    self._blank(row)
                if ended or step == max_steps:
                    rows = [row for row in rows if row not in episodes]
        except Fault as fault:
            seed = f" with seed {seeds[fault.env]}" if fault.env in seeds else ""
            raise fault.error(f"step {step} of the evaluation episode{seed}") from fault.__cause__
        return [episodes[row] for row in played]

    def _render(self, render: Any) -> None:
        if render is not None:
            try:
                frame = self.envs.render()
            except Exception as error:
                raise raised(0, "render()", error) from error
            render(frame)

    def _blank(self, rows: Any) -> None:
        arrays = self.envs.arrays
        for batch, row in zip(arrays.obs[0], self._filler, strict=True):
            batch[rows] = row[0]
        if self.spec.mask:
            arrays.mask[0][rows] = True

    def close(self) -> None:
        if self._starts:
            self._starts.put_back()
        self.envs.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Sums:
    """Of the step keys. Single envs have a set each, whose names depend on no other episode."""

    def __init__(
        self, envs: EpisodeEnvs, keys: StepKeys, info_keys: Sequence[str], rows: list[int]
    ) -> None:
        self._envs, self._keys = envs, keys
        owners, size = ([0], envs.width) if envs.is_vector else (rows, 1)
        self._sums = {row: StepSums(keys, envs.spec, size, info_keys) for row in owners}
        self._latest: dict[int, dict[str, Any]] = {row: {} for row in owners}

    def add(self, rows: list[int]) -> None:
        if isinstance(envs := self._envs, VectorRows):
            self._latest[0] = self._sums[0].add(envs.columns)
            return
        for row in rows if self._keys else ():
            found = {name: np.array([x]) for name, x in envs.numbers(row).items()}
            self._latest[row] = self._sums[row].add(found)

    def _place(self, row: int) -> tuple[int, int]:
        return (0, row) if self._envs.is_vector else (row, 0)

    def latest(self, row: int) -> dict[str, Any]:
        owner, k = self._place(row)
        return {name: column[k : k + 1] for name, column in self._latest[owner].items()}

    def end(self, row: int) -> tuple[dict[str, float], tuple[str, ...]]:
        owner, k = self._place(row)
        return self._sums[owner].end(k)


class _KeptSteps:
    """One episode's steps, read from its row of the arrays. Made just after its reset."""

    def __init__(self, arrays: StepArrays, row: int, masks: bool) -> None:
        self._arrays, self._row = arrays, row
        self._masks = [arrays.mask[0][row].copy()] if masks and arrays.spec.mask else []
        self._obs = [[batch[row].copy() for batch in arrays.obs[0]]]
        self._steps: list[tuple[Any, ...]] = []

    def add(self, action: list[Any], extras: dict[str, Any]) -> None:
        arrays, row = self._arrays, self._row
        self._obs.append([batch[row].copy() for batch in arrays.obs[0]])
        if self._masks:
            self._masks.append(arrays.mask[0][row].copy())
        outcome = arrays.reward[row], arrays.terminated[row], arrays.truncated[row]
        self._steps.append((action, extras, *outcome))

    def stack(self, capped: bool, with_extras: bool) -> dict[str, Any]:
        spec = self._arrays.spec
        action, extras, reward, terminated, truncated = zip(*self._steps, strict=True)

        def columns(rows: Any) -> list[Any]:
            return [np.array(column) for column in zip(*rows, strict=True)]

        steps = {
            "obs": spec.obs.unflatten(columns(self._obs[:-1])),
            "action": spec.action.unflatten(columns(action)),
            "reward": np.array(reward),
            "next_obs": spec.obs.unflatten(columns(self._obs[1:])),
            "terminated": np.array(terminated),
            "truncated": np.array([*truncated[:-1], truncated[-1] or capped]),
        }
        if self._masks:
            steps["masks"] = np.array(self._masks)
        if with_extras:  # The last step has every name.
            steps["extras"] = {
                name: np.concatenate([step.get(name, np.zeros_like(last)) for step in extras])
                for name, last in extras[-1].items()
            }
        return steps
