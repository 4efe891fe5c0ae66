"""The file formats of an export. Each gives a file's bytes, and a function that runs those."""

import io
import json
import os
from collections.abc import Callable
from typing import Any

import torch

from canter.core.errors import require
from canter.core.spaces import Leaves
from canter.policies.export.graph import Graph

Runner = Callable[[Leaves], Leaves]
"""From an array for each input of the signature to one for each output."""

OPSET = 18
"""The oldest that PyTorch's exporter writes directly, so that old runtimes read it too."""
IR_VERSION = 8
"""That of this opset. The exporter states a later one, which old runtimes refuse unread."""
SPEC_KEY = "canter.spec"


def to_onnx(policy: Graph, example: Leaves) -> tuple[bytes, Runner]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import, and on by default
    needed = ("onnx", "onnxscript", "onnx_ir.passes.common", "onnxruntime")
    onnx, _, passes, runtime = (require(module, "onnx") for module in needed)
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
    return data, lambda arrays: tuple(session.run(outputs, dict(zip(inputs, arrays, strict=True))))


def to_pt2(policy: Graph, example: Leaves) -> tuple[bytes, Runner]:
    program, signature, file = policy.trace(example), policy.signature, io.BytesIO()
    program.example_inputs = None  # they would be stored as a pickle
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file, extra_files={SPEC_KEY: json.dumps(signature.spec.to_json())})
    module = torch.export.load(io.BytesIO(data := file.getvalue())).module()

    def run(arrays: Leaves) -> Leaves:
        args, kwargs = signature.arguments(tuple(torch.tensor(x) for x in arrays))
        return tuple(x.numpy() for x in signature.results(module(*args, **kwargs)))

    return data, run


FORMATS = {".onnx": to_onnx, ".pt2": to_pt2}
