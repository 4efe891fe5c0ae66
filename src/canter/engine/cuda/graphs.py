"""A CUDA graph around a traced or compiled step."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from canter.engine.trace.recording import Undo
from canter.engine.trace.watching import no_garbage_collection

WARM_UPS = 3


class _Neighbours(list[torch.cuda.CUDAGraph]):
    """The graphs that were captured on one stream, which must be freed together.

    PyTorch hands out 32 streams in turn. The graphs of one share its cuBLAS workspace, and freeing
    any of them frees that.
    """


_neighbours: WeakValueDictionary[torch.cuda.Stream, _Neighbours] = WeakValueDictionary()


def as_cuda_graph(run: Callable[[], Any], undo: Undo, device: torch.device) -> Callable[[], None]:
    """Capture ``run``, whose tensors never move. The warm-up that capture needs is undone."""
    graph = torch.cuda.CUDAGraph()
    # Freeing an earlier learner's graph would spoil the capture in progress.
    with torch.cuda.device(device), no_garbage_collection():
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        neighbours = _neighbours.setdefault(side, _Neighbours())
        neighbours.append(graph)
        try:
            with torch.cuda.stream(side):
                for _ in range(WARM_UPS):
                    run()
                with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                    run()
        finally:
            torch.cuda.synchronize()
            undo.restore()
    place = len(neighbours) - 1
    return lambda: neighbours[place].replay()
