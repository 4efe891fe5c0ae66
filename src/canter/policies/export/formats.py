"""The file formats of an export. Each gives its files' bytes, and a function that runs those."""

import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from canter.core.errors import require
from canter.core.spaces import MASK_KEY, Leaves
from canter.policies.export.c import text
from canter.policies.export.c.interface import prefix_of
from canter.policies.export.c.running import Executable, find_compiler
from canter.policies.export.c.translation import step_of
from canter.policies.export.graph import Graph

Runner = Callable[[Leaves], Leaves]
"""From an array for each input of the signature to one for each output."""

OPSET = 18
"""The oldest that PyTorch's exporter writes directly, so that old runtimes read it too."""
IR_VERSION = 8
"""That of this opset. The exporter states a later one, which old runtimes refuse unread."""
SPEC_KEY = "canter.spec"


class Export(NamedTuple):
    files: dict[Path, bytes]
    run: Runner
    usage: list[str]
    """Lines that say what it takes and gives."""


class Format(NamedTuple):
    make: Callable[[Graph, Leaves, Path, Path], Export]
    """From a policy, a batch of its inputs, the path to be written and a temporary folder."""
    keeps_float64: bool
    remedy: str


def to_onnx(policy: Graph, example: Leaves, path: Path, _: Path) -> Export:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import, and on by default
    needed = ("onnx", "onnxscript", "onnx_ir.passes.common", "onnxruntime")
    onnx, _script, passes, runtime = (require(module, "onnx") for module in needed)
    inputs, outputs = list(policy.signature.inputs), list(policy.signature.outputs)
    exported: Any = torch.onnx.export(policy.trace(example), opset_version=OPSET, verbose=False)
    model, graph = exported.model, exported.model.graph
    for value, name in zip([*graph.inputs, *graph.outputs], inputs + outputs, strict=True):
        value.name, value.shape = name, value.shape.copy()
        value.shape[0] = "batch"
    # A key such as "view" may also be the name of a value inside the graph.
    passes.NameFixPass()(model)
    # Each node carries a stack trace, with the paths of the machine that made it.
    passes.ClearMetadataAndDocStringPass()(model)
    model.metadata_props[SPEC_KEY] = json.dumps(policy.signature.spec.to_json())
    model.ir_version = IR_VERSION
    data = exported.model_proto.SerializeToString()
    onnx.checker.check_model(data)
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = runtime.InferenceSession(data, options, ["CPUExecutionProvider"])

    def run(arrays: Leaves) -> Leaves:
        return tuple(session.run(outputs, dict(zip(inputs, arrays, strict=True))))

    return Export({path: data}, run, _inputs_and_outputs(policy))


def to_pt2(policy: Graph, example: Leaves, path: Path, _: Path) -> Export:
    program, signature, file = policy.trace(example), policy.signature, io.BytesIO()
    program.example_inputs = None  # they would be stored as a pickle
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file, extra_files={SPEC_KEY: json.dumps(signature.spec.to_json())})
    module = torch.export.load(io.BytesIO(data := file.getvalue())).module()

    def run(arrays: Leaves) -> Leaves:
        args, kwargs = signature.arguments(tuple(torch.tensor(x) for x in arrays))
        return tuple(x.numpy() for x in signature.results(module(*args, **kwargs)))

    return Export({path: data}, run, _inputs_and_outputs(policy))


def _inputs_and_outputs(policy: Graph) -> list[str]:
    signature, lines = policy.signature, []
    observed = list(signature.inputs)[: len(signature.spec.obs.leaves)]
    seen = [observed[index] for index in policy.policy.network.encoding.chosen]
    hidden = [x for x in observed if x not in seen and not x.startswith(MASK_KEY)]
    for side, leaves in (("input", signature.inputs), ("output", signature.outputs)):
        for name, leaf in leaves.items():
            shape = ", ".join(map(str, ("batch", *leaf.shape)))
            note = ", which the actor does not see: pass zeros" * (name in hidden)
            lines.append(f"{side:7}{name}: {leaf.dtype} [{shape}]{note}")
    return lines


def to_c(policy: Graph, example: Leaves, path: Path, folder: Path) -> Export:
    compiler, beside = find_compiler(), path.with_suffix(".h")
    step = step_of(policy, example, prefix_of(path.stem))
    header, source = text.files_of(step, policy.signature.spec, beside.name)
    files = {beside: header.encode("ascii"), path: source.encode("ascii")}
    run = Executable(compiler, step, header, {x.name: data for x, data in files.items()}, folder)
    resets = [f"void {step.prefix}_reset(void), before each episode"] * bool(step.state_size)
    return Export(files, run, [text.prototype(step), *resets, text.sizes(step)])


_OWN = "In eval mode, your own networks must be tensor operations"
_PURE = "with no randomness, state, NumPy or Python branch on a tensor's value"
_IN_BATCHES = f"{_OWN} for any batch size, {_PURE}, and with x.shape[0] for len(x)."
FORMATS = {
    ".onnx": Format(to_onnx, True, _IN_BATCHES),
    ".pt2": Format(to_pt2, True, _IN_BATCHES),
    ".c": Format(to_c, False, f"{_OWN} that float32 is enough for, {_PURE}. Or use .pt2."),
}
