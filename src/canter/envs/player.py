"""Playing episodes from given seeds, each exactly once, for evaluation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from canter.core.batches import Episode
from canter.core.errors import UsageError
from canter.core.specs import MASK_KEY, EnvSpec, Leaves
from canter.envs.board import FINAL, Board
from canter.envs.faults import Fault, raised
from canter.envs.groups import Plan
from canter.envs.masks import first_legal
from canter.envs.ready import Ready
from canter.envs.seeding import Seeding
from canter.envs.slots import Slot, require_alike
from canter.envs.sources import EnvSource, as_source, is_vector
from canter.envs.values import ActionGuard, ObservationGuard, filler

Act = Callable[[Leaves, Any, Any], Leaves]
"""From observations, masks and which rows are active, to actions."""


class Stage(Protocol):
    """Envs that can each play one episode. Row k belongs to the k-th seed."""

    spec: EnvSpec
    board: Board
    """Side 0 holds what to act on. Side ``FINAL`` holds the last observation of an episode."""
    width: int
    """How many episodes can be played at once."""

    def begin(self, seeds: dict[int, int]) -> None: ...
    def step(self, rows: Sequence[int], action: Leaves) -> list[int]: ...
    def summary(self, row: int) -> dict[str, float]: ...
    def render(self) -> Any: ...
    def close(self) -> None: ...


class _SingleEnvs:
    def __init__(self, source: EnvSource, first: Any, slots: int, keys: Sequence[str]) -> None:
        self._source, self._keys = source, keys
        self._slots = [Slot(first, 0, keys)]
        self.spec = self._slots[0].describe(self._slots[0].reset(0)[1], slots, source.clip_reward)
        self.board = Board(self.spec)
        self.width = slots if source.repeatable else 1
        self._slots[0].attach(self.board)
        self._actions = ActionGuard(self.spec.action)

    def begin(self, seeds: dict[int, int]) -> None:
        for row, seed in seeds.items():
            if row < len(self._slots):
                obs, info = self._slots[row].reset(seed)
            else:
                env = self._source.make() if self._source.repeatable else self._slots[0].env
                slot = Slot(env, row, self._keys)
                self._slots.append(slot)
                slot.attach(self.board)
                obs, info = slot.reset(seed)
                spec = slot.describe(info, self.spec.n_envs, self.spec.clip_reward)
                require_alike(row, spec, self.spec)
            self._slots[row].show(obs, info, 0)

    def step(self, rows: Sequence[int], action: Leaves) -> list[int]:
        pairs = zip(rows, self._actions.rows(action), strict=True)
        return [row for row, each in pairs if self._slots[row].step(each, 0) is not None]

    def summary(self, row: int) -> dict[str, float]:
        return self._slots[row].summary()

    def render(self) -> Any:
        return self._slots[0].env.render()

    def close(self) -> None:
        slots, self._slots = self._slots, []
        for slot in slots:
            self._source.release(slot.env)


class _VectorRows:
    """Every env of a vector env steps, but only the first episode of each counts."""

    def __init__(self, source: EnvSource, env: Any, keys: tuple[str, ...]) -> None:
        self._envs = Ready(env, Plan(source, 0, Seeding("independent", 0), keys), None)
        self.spec = dataclasses.replace(self._envs.spec, tensor_device=None)
        self.board = Board(self.spec)
        self.width = self.spec.n_envs

    def begin(self, seeds: dict[int, int]) -> None:
        first = next(iter(seeds.values()))
        self._envs.begin([seeds.get(row, first) for row in range(self.width)])
        self._show(list(seeds), self._envs.obs, self._envs.mask, 0)

    def _show(self, rows: Sequence[int], obs: Leaves, mask: Any, side: int) -> None:
        host = self._envs.arrays.host
        for shown, batch in zip(self.board.obs[side], obs, strict=True):
            shown[rows] = host(batch)[rows]
        if mask is not None:
            self.board.mask[side][rows] = host(mask)[rows]

    def step(self, rows: Sequence[int], action: Leaves) -> list[int]:
        envs, board, host = self._envs, self.board, self._envs.arrays.host
        mask = None if envs.mask is None else host(envs.mask)
        whole = first_legal(self.spec.action, mask, self.width)
        for batch, chosen in zip(whole, action, strict=True):
            batch[rows] = chosen
        step = envs.step(whole)
        for name in ("reward", "terminated", "truncated"):
            getattr(board, name)[:] = host(getattr(step, name))
        for side in (0, FINAL):
            self._show(rows, step.next_obs, step.next_mask, side)
        return [episode.env for episode in step.episodes if episode.env in rows]

    def summary(self, row: int) -> dict[str, float]:
        return self._envs.summary(row)

    def close(self) -> None:
        self._envs.close()

    def render(self) -> Any:
        frames = self._envs.env.render()
        return frames[0] if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else frames


class Player:
    """Up to ``slots`` envs, made when they are first needed and kept between calls.

    Where the source makes a vector env, ``spec.n_envs`` is its size, and so is the batch's.
    """

    def __init__(self, source: EnvSource, slots: int, info_keys: Sequence[str] = ()) -> None:
        if slots < 1:
            raise UsageError(f"slots is {slots}. Give at least 1.")
        source = as_source(source, None, ())
        keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        first = source.make()
        if is_vector(first):
            self._stage: Stage = _VectorRows(source, first, keys)
        else:
            try:
                self._stage = _SingleEnvs(source, first, slots, keys)
            except BaseException as error:
                source.release(first)
                if isinstance(error, Fault):
                    raise error.error("at its first reset for evaluation") from error.__cause__
                raise
        self.source, self.slots = source, slots
        self.spec = self._stage.spec
        self._observations = ObservationGuard(self.spec.obs)
        self._actions = ActionGuard(self.spec.action)
        self._filler = filler(self.spec.obs, 1)
        if self.spec.mask == "obs":
            for (path, _), row in zip(self.spec.obs.named_leaves, self._filler, strict=True):
                if path.partition(".")[0] == MASK_KEY:
                    row[...] = 1

    def play(
        self,
        seeds: Sequence[int],
        act: Act,
        *,
        max_steps: int,
        keep_transitions: bool = False,
        render: Callable[[Any], Any] | None = None,
    ) -> list[Episode]:
        """One episode for each seed, in their order. ``render`` is shown the first of them."""
        if len(seeds) > self.slots:
            raise UsageError(f"got {len(seeds)} seeds for {self.slots} slots. Play them in turns.")
        if max_steps < 1:
            raise UsageError(f"max_steps is {max_steps}. Give at least 1.")
        episodes: list[Episode] = []
        for start in range(0, len(seeds), self._stage.width):
            turn = list(enumerate(seeds))[start : start + self._stage.width]
            by_row = {slot % self.spec.n_envs: int(seed) for slot, seed in turn}
            shown = render if start == 0 else None
            episodes += self._play(by_row, act, max_steps, keep_transitions, shown)
        return episodes

    def _play(
        self, seeds: dict[int, int], act: Act, max_steps: int, keep: bool, render: Any
    ) -> list[Episode]:
        stage, board = self._stage, self._stage.board
        active = np.zeros(self.spec.n_envs, bool)
        active[list(seeds)] = True
        returns = np.zeros(self.spec.n_envs)
        kept: dict[int, list[Any]] = {row: [] for row in seeds}
        episodes, rows, step = {}, list(seeds), 0
        try:
            self._blank(..., 0)
            stage.begin(seeds)
            self._blank(~active, 0)
            self._observations.check(board.obs[0])
            self._render(render)
            while rows:
                step += 1
                before = [self._row(0, row) for row in rows] if keep else []
                mask = None if board.mask[0] is None else board.mask[0].copy()
                chosen = act(tuple(batch.copy() for batch in board.obs[0]), mask, active.copy())
                action = tuple(np.asarray(batch)[rows] for batch in chosen)
                action = self._actions.clean(action, len(rows))
                ended = stage.step(rows, action)
                if ended:
                    board.copy_rows(ended, FINAL, 0)
                self._observations.check(board.obs[0])
                np.add(returns, board.reward, out=returns, where=active)
                if rows[0] == 0:
                    self._render(render)
                for position, obs in enumerate(before):
                    row = rows[position]
                    taken = [batch[position] for batch in action]
                    flags = board.terminated[row], board.truncated[row]
                    kept[row].append((obs, taken, board.reward[row], self._row(0, row), *flags))
                for row in rows if step == max_steps else ended:
                    capped = row not in ended
                    steps = self._stack(kept[row], capped) if keep else None
                    total, info = float(returns[row]), stage.summary(row)
                    episodes[row] = Episode(row, total, step, seeds[row], info, capped, steps)
                    active[row] = False
                    self._blank(row, 0)
                rows = [row for row in rows if row not in episodes]
        except Fault as fault:
            seed = f" with seed {seeds[fault.env]}" if fault.env in seeds else ""
            raise fault.error(f"step {step} of the evaluation episode{seed}") from fault.__cause__
        return [episodes[row] for row in seeds]

    def _render(self, render: Any) -> None:
        if render is not None:
            try:
                frame = self._stage.render()
            except Exception as error:
                raise raised(0, "render()", error) from error
            render(frame)

    def _blank(self, rows: Any, side: int) -> None:
        board = self._stage.board
        for batch, row in zip(board.obs[side], self._filler, strict=True):
            batch[rows] = row[0]
        if self.spec.mask:
            board.mask[side][rows] = True

    def _row(self, side: int, row: int) -> list[Any]:
        return [batch[row].copy() for batch in self._stage.board.obs[side]]

    def _stack(self, steps: list[Any], capped: bool) -> dict[str, Any]:
        obs, action, reward, next_obs, terminated, truncated = zip(*steps, strict=True)

        def columns(rows: Any) -> list[Any]:
            return [np.array(column) for column in zip(*rows, strict=True)]

        return {
            "obs": self.spec.obs.unflatten(columns(obs)),
            "action": self.spec.action.unflatten(columns(action)),
            "reward": np.array(reward),
            "next_obs": self.spec.obs.unflatten(columns(next_obs)),
            "terminated": np.array(terminated),
            "truncated": np.array([*truncated[:-1], truncated[-1] or capped]),
        }

    def close(self) -> None:
        self._stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
