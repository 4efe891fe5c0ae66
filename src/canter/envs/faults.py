"""What went wrong with one env, on its way to the code that knows the step at which it did."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from canter.core.errors import CanterError, EnvError, UsageError, first_line, place_of


class Fault(Exception):
    """Crosses a process boundary, and becomes an ``EnvError`` or a ``UsageError``."""

    def __init__(self, env: int | None, text: str, usage: bool = False) -> None:
        super().__init__(env, text, usage)
        self.env, self.text, self.usage = env, text, usage

    def __str__(self) -> str:
        return self.text

    def error(self, when: str, whole: str = "the vector env") -> CanterError:
        who = whole if self.env is None else f"env {self.env}"
        return (UsageError if self.usage else EnvError)(f"{who}, {when}: {self.text}")


@contextmanager
def reported(when: str) -> Iterator[None]:
    """Turn a fault into the user's error."""
    try:
        yield
    except Fault as fault:
        raise fault.error(when) from fault.__cause__


@contextmanager
def opening(close: Callable[[], None], when: str = "at its first reset") -> Iterator[None]:
    """Close envs that fail before anyone else holds them."""
    try:
        with reported(when):
            yield
    except BaseException:
        close()
        raise


def raised(env: int | None, what: str, error: BaseException) -> Fault:
    """The fault for an exception inside the user's code."""
    if isinstance(error, Fault):  # from one of Canter's own wrappers, which knows no index
        return Fault(env, error.text, error.usage)
    text = f"{what} raised {first_line(error)}"
    if isinstance(error, TypeError) and what == "reset()" and "keyword argument" in str(error):
        return Fault(env, f"{text}. Define it as reset(self, *, seed=None, options=None).", True)
    if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
        return old_api(env, "step() returned 4 values")
    return Fault(env, f"{text} {place_of(error)}")


def old_api(env: int | None, found: str) -> Fault:
    return Fault(
        env,
        f"{found}, as in the old gym API. Use Gymnasium's: return (obs, info) from reset() and "
        "(obs, reward, terminated, truncated, info) from step(), or wrap the env in "
        "shimmy.GymV21CompatibilityV0.",
        usage=True,
    )
