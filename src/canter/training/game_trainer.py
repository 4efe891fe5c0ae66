"""What one round is for the learners of a game, each of which keeps its own rhythm."""

import math
from collections.abc import Mapping
from typing import Any

from canter.core.errors import notice
from canter.core.protocols import History, State
from canter.training.trainer import Trainer
from canter.training.trainers import earned_updates


class GameTrainer(Trainer):
    """A round ends wherever one learner's would, and each learner that is due then updates."""

    collector: Any

    def __init__(self, learner: Any, collector: Any, **settings: Any) -> None:
        super().__init__(learner, collector, **settings)
        n_envs, self._periods = collector.envs.spec.n_envs, []
        for student in collector.students:
            options = student.algorithm
            period = options.rollout_steps if _on_policy(student) else options.update_every
            self._periods.append(math.ceil(period / n_envs) * n_envs)
        # For each learner: its updates so far if off-policy, or else the step of its latest round
        # and the transitions that it had by then.
        self._marks = [[0, 0] for _ in collector.students]

    @property
    def histories(self) -> Mapping[str, History]:
        return self.collector.histories

    def _round(self) -> bool:
        students, step = self.collector.students, self.step
        ends = [
            mark[0] + period if _on_policy(student) else step - step % period + period
            for student, period, mark in zip(students, self._periods, self._marks, strict=True)
        ]
        end = min(*ends, self.budget)
        self.collector.collect(end)
        if self.step < end:
            return False
        with self.meter.timing("update"):
            for student, due, mark in zip(students, ends, self._marks, strict=True):
                if self.step >= min(due, self.budget):
                    (self._learn_once if _on_policy(student) else self._catch_up)(student, mark)
        self.collector.end_round()
        return True

    def _learn_once(self, student: Any, mark: list[int]) -> None:
        if student.stored > mark[1]:  # its agents may have had no turn in all this round
            student.learner.update(student.buffer)
        student.clear()
        mark[:] = self.step, student.stored

    def _catch_up(self, student: Any, mark: list[int]) -> None:
        earned = earned_updates(student.algorithm, self.step)
        for _ in range(earned - mark[0] if student.stored else 0):
            student.learner.update(student.buffer)
        mark[0] = earned

    def _end(self) -> None:
        super()._end()
        for student in self.collector.students if self.status == "finished" else ():
            if self.learner.engine.updates and not student.learner.engine.updates:
                notice(f"{student.name!r} took no update. Raise steps, or lower learning_starts.")

    def state_dict(self) -> State:
        return {**super().state_dict(), "marks": [list(mark) for mark in self._marks]}

    def load_state_dict(self, state: State) -> list[str]:
        self._marks = [list(mark) for mark in state["marks"]]
        return super().load_state_dict(state)


def _on_policy(student: Any) -> bool:
    return student.algorithm.family == "on_policy"
