"""Notice changes to a learner that its optimisers and graphs cannot follow."""

from torch import nn

from canter.core.errors import UsageError

_IN_PLACE = "Change its values in place, with copy_, mul_, load_state_dict or reset_parameters."


class Wiring:
    """Which modules and parameters a learner has, where those lie, and which of them learn."""

    def __init__(self, root: nn.Module) -> None:
        self._parts = [
            (table, name, part, f"{path}.{name}".lstrip("."))
            for path, module in root.named_modules()
            for table in (vars(module)["_modules"], vars(module)["_parameters"])
            for name, part in table.items()
        ]
        self._weights = [(x, x.detach(), x.requires_grad, n) for n, x in root.named_parameters()]

    def check(self) -> None:
        for table, name, part, path in self._parts:
            if table.get(name) is not part:
                raise UsageError(f"{path} was replaced, which updates would not see. {_IN_PLACE}")
        for weight, memory, learns, path in self._weights:
            if not weight.is_set_to(memory):
                raise UsageError(
                    f"{path}.data was replaced, which updates would not see. {_IN_PLACE} To copy "
                    "or move a learner, build another and load this one's state_dict into it."
                )
            if weight.requires_grad is not learns:
                raise UsageError(
                    f"{path} was {'frozen' if learns else 'unfrozen'}, but what learns is fixed "
                    "when a learner is built. Let the network's factory set requires_grad. To "
                    "change it part way, start a second run with init."
                )
