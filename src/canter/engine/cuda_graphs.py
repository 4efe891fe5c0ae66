"""A CUDA graph around a traced or compiled step. This file has not yet run on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from canter.engine.recording import Undo


def as_cuda_graph(run: Callable[[], Any], undo: Undo, device: torch.device) -> Callable[[], None]:
    """Capture ``run``, whose tensors never move. The warm-up that capture needs is undone."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                for _ in range(3):
                    run()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, stream=side):
                run()
        finally:
            torch.cuda.synchronize()
            undo.restore()
    return graph.replay
