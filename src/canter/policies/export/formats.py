"""The file formats of an export. Each turns a program into bytes, and bytes into a function."""

import io
import json
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from canter.core.errors import require
from canter.core.spaces import Leaves
from canter.policies.export.graph import Signature

Runner = Callable[[Leaves], Leaves]
"""From an array for each input of the signature to one for each output."""

OPSET = 18
"""The oldest that PyTorch's exporter writes directly, so that old runtimes read it too."""
IR_VERSION = 8
"""That of this opset. The exporter states a later one, which old runtimes refuse unread."""
SPEC_KEY = "canter.spec"


class Onnx:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import, and on by default
        self._onnx = require("onnx", "onnx")
        require("onnxscript", "onnx")
        self._passes = require("onnx_ir.passes.common", "onnx")
        self._runtime = require("onnxruntime", "onnx")

    def write(self, program: ExportedProgram) -> bytes:
        exported: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False)
        model, graph = exported.model, exported.model.graph
        names = [*self.signature.inputs, *self.signature.outputs]
        for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
            value.name, value.shape = name, value.shape.copy()
            value.shape[0] = "batch"
        # A key such as "view" may also be the name of a value inside the graph.
        self._passes.NameFixPass()(model)
        # Each node carries a stack trace, with the paths of the machine that made it.
        self._passes.ClearMetadataAndDocStringPass()(model)
        model.metadata_props[SPEC_KEY] = json.dumps(self.signature.spec.to_json())
        model.ir_version = IR_VERSION
        data = exported.model_proto.SerializeToString()
        self._onnx.checker.check_model(data)
        return data

    def read(self, data: bytes) -> Runner:
        options = self._runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = self._runtime.InferenceSession(data, options, ["CPUExecutionProvider"])
        inputs, outputs = list(self.signature.inputs), list(self.signature.outputs)
        return lambda arrays: tuple(session.run(outputs, dict(zip(inputs, arrays, strict=True))))


class Pt2:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def write(self, program: ExportedProgram) -> bytes:
        program.example_inputs = None  # they would be stored as a pickle
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        file, spec = io.BytesIO(), json.dumps(self.signature.spec.to_json())
        torch.export.save(program, file, extra_files={SPEC_KEY: spec})
        return file.getvalue()

    def read(self, data: bytes) -> Runner:
        module, signature = torch.export.load(io.BytesIO(data)).module(), self.signature

        def run(arrays: Leaves) -> Leaves:
            args, kwargs = signature.arguments(tuple(torch.tensor(x) for x in arrays))
            return tuple(x.numpy() for x in signature.results(module(*args, **kwargs)))

        return run


FORMATS: dict[str, type[Onnx] | type[Pt2]] = {".onnx": Onnx, ".pt2": Pt2}
