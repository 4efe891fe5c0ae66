"""Notice changes to a learner that its optimisers and graphs cannot follow."""

from itertools import chain
from operator import attrgetter

from torch import Tensor, nn

from canter.core.errors import UsageError

_IN_PLACE = "Change its values in place, with copy_, mul_, load_state_dict or reset_parameters."
_LEARNS = attrgetter("requires_grad")


class Wiring:
    """Which modules and parameters a learner has, where those lie, and which of them learn."""

    def __init__(self, root: nn.Module) -> None:
        self._tables = [
            (table, dict(table), f"{path}." if path else "")
            for path, module in root.named_modules()
            for table in (vars(module)["_modules"], vars(module)["_parameters"])
        ]
        self._views = [table.values() for table, _, _ in self._tables]
        self._identities = self._identify()
        named = dict(root.named_parameters())
        self._names, self._weights = list(named), list(named.values())
        self._memories = [weight.detach() for weight in self._weights]
        self._addresses = [*map(Tensor.data_ptr, self._weights)]
        self._learns = [*map(_LEARNS, self._weights)]

    def is_intact(self) -> bool:
        """Whether graphs that were recorded since it was made still read the right memory."""
        addresses = [*map(Tensor.data_ptr, self._weights)]
        return addresses == self._addresses and self._identify() == self._identities

    def check(self) -> None:
        """It may run after every step, so its loops are left to ``map``."""
        if self._identify() != self._identities:
            self._refuse_changed_part()
        if not all(in_place := [*map(Tensor.is_set_to, self._weights, self._memories)]):
            raise UsageError(
                f"{self._names[in_place.index(False)]}.data was replaced, which updates would not "
                f"see. {_IN_PLACE} To move a learner, build another and load this one's state_dict "
                "into it."
            )
        self.check_frozen()

    def check_frozen(self) -> None:
        """The part of ``check`` that is quick enough for every update."""
        if (now := [*map(_LEARNS, self._weights)]) != self._learns:
            at = next(i for i, learns in enumerate(now) if learns != self._learns[i])
            raise UsageError(
                f"{self._names[at]} was {'unfrozen' if now[at] else 'frozen'}, but what learns is "
                "fixed when a learner is built. Let the network's factory set requires_grad. To "
                "change it part way, start a second run with init."
            )

    def _identify(self) -> list[int]:
        return [*map(id, chain.from_iterable(self._views))]

    def _refuse_changed_part(self) -> None:
        for table, parts, path in self._tables:
            for name in (*parts, *table):
                if name not in parts:
                    raise UsageError(
                        f"{path}{name} was added, which updates and saved policies would not see. "
                        "Let the network's factory add it, with a buffer that switches it on."
                    )
                if table.get(name) is not parts[name]:
                    raise UsageError(
                        f"{path}{name} was replaced, which updates would not see. {_IN_PLACE}"
                    )
