"""Assertions that say what differs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_FILES = ("policy.safetensors", "best.safetensors", "evaluations.csv", "episodes.csv", "scores.csv")


def expect(condition: Any, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module.state_dict().items() if isinstance(x, Tensor)}


def differing(first: nn.Module, second: nn.Module) -> list[str]:
    ours, theirs = tensors(first), tensors(second)
    return [
        k
        for k in {**ours, **theirs}
        if k not in ours or k not in theirs or not torch.equal(ours[k], theirs[k])
    ]


def assert_same_bits(first: nn.Module, second: nn.Module, between: str = "the two") -> None:
    names = differing(first, second)
    expect(not names, f"{len(names)} tensors differ between {between}, such as {names[:1]}")


def assert_same_files(first: Path, second: Path) -> None:
    """Two run folders hold the same policies and logs, but for timings."""
    for name in _FILES:
        if (first / name).exists() or (second / name).exists():  # a run may have no evaluation
            expect((first / name).read_bytes() == (second / name).read_bytes(), f"{name} differs")
    rows = [(folder / "metrics.csv").read_text("utf-8").splitlines() for folder in (first, second)]
    ours, theirs = ([row for row in each if ",time/" not in row] for each in rows)
    expect(ours == theirs, f"metrics.csv differs, as in {sorted({*ours} ^ {*theirs})[:2]}")
