"""The processes of a data-parallel run, over ``torch.distributed``'s default group.

Every method here is a collective: all ranks must call it, in the same order.
"""

import atexit
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from canter.core.errors import CanterError, first_line
from canter.core.launch import has_other_ranks


@dataclass(frozen=True)
class Ranks:
    """This process's place. With a ``size`` of 1, nothing is ever sent."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def current() -> "Ranks":
        if distributed.is_available() and distributed.is_initialized():
            return Ranks(distributed.get_rank(), distributed.get_world_size())
        return Ranks()

    @staticmethod
    def join(timeout: float) -> "Ranks":
        """The current ranks, after joining them if torchrun started this process."""
        if has_other_ranks() and not distributed.is_initialized():
            _checked(_start, timedelta(seconds=timeout))
            atexit.register(distributed.destroy_process_group)
        return Ranks.current()

    @property
    def restarted(self) -> bool:
        """Whether torchrun has started them again. Only the machine that failed counts it."""
        again = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        return any(self.gather(again))

    def mean_(self, tensor: Tensor) -> Tensor:
        """In place. Every rank gets the same bits."""
        if self.size > 1:
            pair = self.size == 2 and tensor.is_cpu
            _checked(partial(_add_other, 1 - self.rank) if pair else distributed.all_reduce, tensor)
            tensor /= self.size
        return tensor

    def take_first_(self, tensor: Tensor) -> Tensor:
        """Rank 0's values, in place."""
        if self.size > 1:
            _checked(distributed.broadcast, tensor, 0)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Each rank's tensor, [size, ...]."""
        stacked = tensor.expand(self.size, *tensor.shape).clone()
        if self.size > 1:
            _checked(distributed.all_gather, list(stacked), tensor.contiguous())
        return stacked

    def gather(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(self.stack(torch.tensor([len(text)])).max())
        rows = self.stack(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.numpy().tobytes()) for row in rows]


def _add_other(other: int, tensor: Tensor) -> None:
    """Between two, one swap takes half the time of gloo's ring."""
    theirs = torch.empty_like(tensor)
    transfers: list[Any] = [distributed.irecv(theirs, other), distributed.isend(tensor, other)]
    for transfer in transfers:
        transfer.wait()
    tensor += theirs


def _start(timeout: timedelta) -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl"
    store, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
    store = distributed.PrefixStore(f"canter/{_attempt(store, rank, size)}", store)
    _keep_to_one_core()
    with _threads_that_wait_their_turn():
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout
        )


def _keep_to_one_core() -> None:
    """With a core for each rank and none to spare, gloo's threads should not use another rank's."""
    with suppress(AttributeError, OSError, KeyError):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) == int(os.environ["LOCAL_WORLD_SIZE"]):
            os.sched_setaffinity(0, {cores[int(os.environ["LOCAL_RANK"])]})


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Threads started inside do not take the core from whoever wakes them.

    Where every core is busy, gloo's otherwise stall an exchange for milliseconds at a time.
    """
    changed = False
    with suppress(AttributeError, OSError):  # it is Linux's, and only saves time
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _attempt(store: Any, rank: int, size: int) -> int:
    """A number that these ranks agree on, and that no earlier ones had.

    Each of the others takes a new ticket, and rank 0 answers each rank's latest until it is seen.
    """
    if rank:
        ticket = store.add(f"canter/ticket/{rank}", 1)
        attempt = int(store.get(f"canter/answer/{rank}/{ticket}"))
        store.add(f"canter/seen/{attempt}", 1)
        return attempt
    attempt, deadline = (
        store.add("canter/attempts", 1),
        time.monotonic() + store.timeout.total_seconds(),
    )
    while store.add(f"canter/seen/{attempt}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not all of them came")
        for other in range(1, size):
            store.set(
                f"canter/answer/{other}/{store.add(f'canter/ticket/{other}', 0)}", str(attempt)
            )
        time.sleep(0.02)
    return attempt


def _checked(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise CanterError(
            f"lost contact with another rank ({first_line(error)}). See that rank's own error, or "
            "raise worker_timeout if it is only slow. Start all ranks again to resume."
        ) from None


_alone = False


@contextmanager
def alone() -> Iterator[None]:
    """Inside, a step averages nothing. For trial runs, which ranks need not take together."""
    global _alone
    before, _alone = _alone, True
    try:
        yield
    finally:
        _alone = before


def _average(tensor: Tensor) -> None:
    if not _alone:
        Ranks.current().mean_(tensor)


_library = torch.library.Library("canter", "DEF")
_library.define("average_(Tensor(a!) tensor) -> ()")
_library.impl("average_", _average, "CompositeExplicitAutograd")
AVERAGE = torch.ops.canter.average_.default
"""``mean_`` as an operator, so that a recorded step knows where its ranks meet."""
