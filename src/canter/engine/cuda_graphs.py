"""A CUDA graph around a traced or compiled step. This file has not yet run on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from canter.engine.recording import Undo


def as_cuda_graph(run: Callable[[], Any], undo: Undo) -> Callable[[], None]:
    """Capture ``run``, whose tensors never move. The warm-up that capture needs is undone."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(side):
            for _ in range(3):
                run()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            run()
    finally:
        torch.cuda.synchronize()
        undo.restore()
    return graph.replay
