"""The state from which each episode of an evaluation begins, whoever plays it and whenever.

Some envs carry something over a reset, such as the day in a data file. There the k-th episode
begins where a new env stands once a reference policy has played the k before it.
"""

from collections.abc import Mapping
from typing import Any, Literal

from canter.core.errors import UsageError
from canter.envs.episodes.episode_envs import EpisodeEnvs, VectorRows
from canter.envs.episodes.reference import (
    STEPS,
    Trace,
    play_reference,
    reference_seed,
    wrappers_learn,
)
from canter.envs.kinds import is_batchable
from canter.envs.layers import layers
from canter.envs.quirks import is_plain, own_attributes
from canter.envs.restore.snapshots import Snapshotter
from canter.envs.sources import EnvSource
from canter.usercode.contents import attributes, digest

Way = Literal["reuse", "new", "load", "resets", "episodes"]
"""Any env will do, or a new one; load a saved state; or a new one after k resets, or k episodes."""

FEW_ROWS = 8
"""A vector env of no more may be played a row at a time, where rows disturb each other."""


class Starts:
    """Finds out at once, from a few reference episodes, what the env carries over."""

    def __init__(self, envs: EpisodeEnvs, source: EnvSource, max_steps: int) -> None:
        self._envs, self._source, self._max_steps = envs, source, max_steps
        self._way: Way = "reuse"
        self._clean: str | None = None
        """The attributes, just after a reset, of an env that was seen to carry nothing over."""
        self._saved: list[Any] = []
        self._used, self._is_played = {0}, False
        self.alone = False
        """Whether episodes have to be played one at a time, since rows disturb each other."""
        self.repeats = True
        """Whether the same seed and actions give the same episode in two new envs."""
        is_simulator = isinstance(envs, VectorRows) and envs.is_simulator
        self._at_once = envs.is_vector and (
            is_simulator or envs.width > FEW_ROWS or not source.repeatable
        )
        """Whether all rows play together in any case, so that one start serves them all."""
        self._is_pure = is_batchable(envs.env(0))
        self._is_tried = not (self._is_pure or is_simulator or source.loans.is_marked)
        if isinstance(envs, VectorRows) and envs.has_curriculum and source.repeatable:
            self._way = "new"
        if not self._is_tried or is_plain(envs.env(0)):
            return
        if source.repeatable:
            envs.renew(0)
            self._examine()
        elif self._snapshotter(0).saves_itself:
            self._saved = [self._snapshotter(0).save()]

    def _snapshotter(self, row: int) -> Snapshotter:
        return Snapshotter(self._envs.env(row))

    def _episode(self) -> Trace:
        return play_reference(self._envs, 0, steps=self._max_steps)

    def _examine(self) -> None:
        envs, shared = self._envs, self._shared()
        first, after_one = self._episode(), self._attributes()
        second, after_two = self._episode(), self._attributes()
        moved = [name for name, now in self._shared().items() if shared.get(name, now) != now]
        if first == second and after_one == after_two:
            self.alone = envs.is_vector and not self._at_once and self._rows_disturb(first.length)
            if not envs.is_vector:
                self.repeats = self._new_env_gives(None) == first
                self._clean = self._attributes_at_a_start(0)
            return
        saved = None if envs.is_vector else self._snapshotter(0).save()
        third = self._episode(), self._attributes()
        if self._new_env_gives(None) != first:
            self._give_up(moved)
            if envs.is_vector or after_one == after_two:
                return
        self.alone = envs.is_vector and not self._at_once
        if (
            saved
            and "refused" not in saved
            and ((self._new_env_gives(saved), self._attributes()) == third)
        ):
            self._way = "load"
        elif first == second or envs.is_vector or not self.repeats:
            self._way = "resets"
        else:
            envs.renew(0)
            play_reference(envs, 0, steps=0)
            self._way = "resets" if self._episode() == second else "episodes"

    def _rows_disturb(self, length: int) -> bool:
        """As where all rows draw from one generator, and so one's reset shifts another's noise."""
        envs, beside = self._envs, range(1, min(self._envs.width, 8))
        return bool(beside) and any(
            play_reference(envs, 0, number) != play_reference(envs, 0, number, beside=beside)
            for number in range(min(32, 2 + 2 * STEPS // max(length, 1)))
        )

    def _give_up(self, moved: list[str]) -> None:
        if moved:
            raise UsageError(
                f"{self._source.name} shares {moved[0]} among its copies, so each episode changes "
                "those of all, and no two evaluations would play the same ones. Give each "
                "env its own, made or copied in __init__, or train with eval_episodes=0."
            )
        self.repeats = False

    def _new_env_gives(self, saved: Any) -> Trace | None:
        self._envs.renew(0)
        try:
            self._load(0, saved)
        except Exception:
            return None
        return self._episode()

    def _load(self, row: int, saved: Any) -> None:
        if saved is not None:
            play_reference(self._envs, row, steps=0)  # an env may lack attributes until it is reset
            self._snapshotter(row).load(saved)

    def _shared(self) -> dict[str, str]:
        """What copies of the env have in common."""
        variables = self._source.read_again().variables
        return {name: digest(each.value, sample=True) for name, each in variables.items()}

    def _attributes(self, row: int = 0) -> str:
        """A simulator of many envs always counts its steps, so it goes by its behaviour alone."""
        own = [] if self._envs.is_vector else own_attributes(self._envs.env(row))
        return digest(own, sample=True)

    def _attributes_at_a_start(self, row: int) -> str:
        play_reference(self._envs, row, steps=0)
        return self._attributes(row)

    @property
    def summary(self) -> str:
        carries = "it carries state over a reset, so each episode begins"
        return {
            "reuse": "nothing is carried from one episode to the next",
            "new": "its steps may move a curriculum, so each batch of episodes begins in a new one",
            "load": f"{carries} from a saved state",
            "resets": f"{carries} in a new env, after as many resets as came before it",
            "episodes": f"{carries} in a new env, after replaying those before it",
        }[self._way]

    def check_for_training(self) -> None:
        """Refuse an env in which training's own scores would be bent."""
        envs, name = self._envs, self._source.name
        if not self._is_tried:
            return
        if not (self._source.repeatable or self._saved or envs.is_vector or is_plain(envs.env(0))):
            self._refuse_drift()
        is_wrapped = len(layers(envs.env(0))) > 1 and not envs.spec.game
        if is_wrapped and self.repeats and self._way != "reuse" and wrappers_learn(envs):
            raise UsageError(
                f"a wrapper of {name} changes observations or rewards by what it has seen in "
                "earlier episodes, which neither evaluation nor a saved policy would know. Remove "
                "it if it normalises, since Canter does that, or train with eval_episodes=0."
            )

    def _refuse_drift(self) -> None:
        """Of an env that can be neither copied nor put back."""
        traces, counts = [], []
        for _ in range(2):
            traces.append(self._episode())
            play_reference(self._envs, 0, steps=0)
            held = (x for layer in layers(self._envs.env(0)) for x in attributes(layer).values())
            counts.append([x for x in held if type(x) is int])
        self.repeats = traces[0] == traces[1]
        if not self.repeats and counts[0] != counts[1]:
            raise UsageError(
                f"{self._source.name} moves on from episode to episode, and cannot be copied, so "
                "no two evaluations would play the same ones. Pass a function that makes it, or "
                "give it state_dict() and load_state_dict()."
            )

    def prepare(self, positions: Mapping[int, int], max_steps: int) -> None:
        """Bring each row's env to where the episode at its position begins, but for its reset."""
        if self._at_once:
            positions = {0: min(positions.values()) // self._envs.width}
        for row, position in positions.items():
            self._prepare(row, position, max_steps)

    def _prepare(self, row: int, position: int, max_steps: int) -> None:
        envs = self._envs
        if not self._source.repeatable:
            if self._saved:
                self.put_back()
                self._walk(row, range(position), 0)
        elif self._way == "reuse":
            # A real policy may leave a trace where the reference policy did not, as by winning.
            if (
                self._clean
                and row in self._used
                and self._attributes_at_a_start(row) != self._clean
            ):
                envs.renew(row)
            self._used.add(row)
        elif self._way == "new":
            if self._is_played:
                envs.renew(row)
            self._is_played = True
        elif self._way == "load" and position:
            while len(self._saved) < position:
                self._restore(row, len(self._saved))
                play_reference(envs, row, len(self._saved), max_steps)
                self._saved.append(self._snapshotter(row).save())
            self._restore(row, position)
        else:
            envs.renew(row)
            self._walk(row, range(position), max_steps if self._way == "episodes" else 0)

    def _restore(self, row: int, position: int) -> None:
        if not (position and self._snapshotter(row).complete):
            self._envs.renew(row)
        self._load(row, self._saved[position - 1] if position else None)

    def _walk(self, row: int, numbers: range, steps: int) -> None:
        for number in numbers:
            if steps:
                play_reference(self._envs, row, number, steps)
            else:
                self._envs.begin({row: reference_seed(number)})

    def put_back(self) -> None:
        """Leave an env that cannot be copied, but saves itself, as it was found."""
        if self._saved and not self._source.repeatable:
            self._snapshotter(0).load(self._saved[0])
