"""DAgger (Ross et al., 2011): cloning a teacher's labels on the states that the clone visits."""

from dataclasses import replace
from typing import ClassVar

from canter.algorithms import bc
from canter.algorithms.options import OffPolicyOptions
from canter.core.options import options
from canter.core.protocols import Needs


@options
class BC(bc.BC):
    """The same options under the same name. It collects and replays as an off-policy algorithm."""

    family: ClassVar[str] = OffPolicyOptions.family
    needs: ClassVar[Needs] = replace(OffPolicyOptions.needs, transitions=False)
    gamma: ClassVar[float] = 0.0
    n_step: ClassVar[int] = 1
    update_every: ClassVar[int] = 16
    learning_starts: ClassVar[int] = 0
    random_steps: ClassVar[int] = 0
    random_shift: ClassVar[int] = 0
    hindsight: ClassVar[bool] = False
    compact_replay: ClassVar[None] = None

    make_buffer = OffPolicyOptions.make_buffer
    rhythm = OffPolicyOptions.rhythm  # type: ignore[assignment]
    expected_updates = OffPolicyOptions.expected_updates  # type: ignore[assignment]
