"""Notice changes to a learner that its optimisers and graphs cannot follow."""

from operator import attrgetter

from torch import nn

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
        named = dict(root.named_parameters())
        self._names, self._weights = list(named), list(named.values())
        self._memories = [weight.detach() for weight in self._weights]
        self._learns = [*map(_LEARNS, self._weights)]

    def check(self) -> None:
        for table, parts, path in self._tables:
            for name, part in parts.items():
                if table.get(name) is not part:
                    raise UsageError(
                        f"{path}{name} was replaced, which updates would not see. {_IN_PLACE}"
                    )
            if len(table) > len(parts):
                raise UsageError(
                    f"{path}{next(name for name in table if name not in parts)} was added, which "
                    "updates and saved policies would not see. Let the network's factory add it, "
                    "with a buffer that switches it on."
                )
        for name, weight, memory in zip(self._names, self._weights, self._memories, strict=True):
            if not weight.is_set_to(memory):
                raise UsageError(
                    f"{name}.data was replaced, which updates would not see. {_IN_PLACE} To move "
                    "a learner, build another and load this one's state_dict into it."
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
