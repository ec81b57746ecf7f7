"""Tracing a module into ONNX, and running the result."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gkd_offline.errors import GkdError

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT, BATCH = "pixels", "batch"
IN_ENCODER = "encoder/"
"""How the names of the encoder's nodes begin."""
_CHATTY = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
_ONLY_FATAL = 4


def can_export() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript"))


def need_export_extra() -> None:
    if not can_export():
        raise GkdError("ONNX needs the export extra: pip install '.[export]'.")


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters, and put back the host's levels, handlers and filters, which their imports change too."""
    loggers = [logging.getLogger(name) for name in _CHATTY]
    levels, root = [logger.level for logger in loggers], logging.getLogger()
    # With no handler there, a library's call of `logging.info` would configure the root logger for good.
    root.addHandler(placeholder := logging.NullHandler())
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        root.removeHandler(placeholder)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@torch.no_grad()
def trace(module: nn.Module, frame: Tensor, output: str, any_batch: bool, opset: int) -> "ModelProto":
    """`frame` is a (1, 3, H, W) example. Code that fixes the batch's size gives a graph for one frame."""
    module.eval()(frame)  # Encoders keep their resized positions, which then enter the graph as a constant.
    export = partial(torch.onnx.export, input_names=[INPUT], output_names=[output], opset_version=opset, verbose=False)
    try:
        traced = _for_any_batch(module, frame) if any_batch else None
        program = export(traced, dynamic_shapes=({0: BATCH},)) if traced else export(module, (frame,), dynamo=True)
    except Exception as error:  # A user's own class may fail to trace in any way.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise GkdError(f"torch cannot express this model in ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        if "model.encoder'" in node.metadata_props.get("pkg.torch.onnx.name_scopes", ""):
            node.name = f"{IN_ENCODER}{node.name}"
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    return program.model_proto


def _for_any_batch(module: nn.Module, frame: Tensor) -> torch.export.ExportedProgram | None:
    """None if the model's code fixes the batch's size, as `len(x)` does."""
    traced = torch.export.export(module, (frame.repeat(2, 1, 1, 1),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    return traced if traced.range_constraints else None


def takes_any_batch(model: "ModelProto") -> bool:
    return bool(model.graph.input[0].type.tensor_type.shape.dim[0].dim_param)


def loop_over_batch(model: "ModelProto") -> None:
    """Make a graph for one frame take any batch, frame by frame."""
    import onnx
    from onnx import helper

    body = onnx.compose.add_prefix_graph(model.graph, "frame/")
    ends = [*model.graph.input, *model.graph.output]
    for end in ends:
        end.type.tensor_type.shape.dim[0].dim_param = BATCH
    nodes = [
        helper.make_node("Constant", [], ["axis"], value_ints=[1]),
        helper.make_node("Unsqueeze", [INPUT, "axis"], ["frames"]),
        helper.make_node("Scan", ["frames"], ["results"], body=body, num_scan_inputs=1),
        helper.make_node("Squeeze", ["results", "axis"], [ends[1].name]),
    ]
    model.graph.CopyFrom(helper.make_graph(nodes, "frames", ends[:1], ends[1:]))


class Session:
    """An ONNX model in onnxruntime, on the CPU."""

    def __init__(self, model: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL
        self.runtime = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, frames: NDArray[np.uint8]) -> NDArray[Any]:
        return self.runtime.run(None, {INPUT: frames})[0]
