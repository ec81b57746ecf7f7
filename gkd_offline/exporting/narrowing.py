"""Narrower numbers for the encoder's part of an ONNX graph, by onnxruntime's own tools."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from gkd_offline.errors import GkdError
from gkd_offline.exporting.graph import IN_ENCODER, INPUT, Session

FP16_LIMIT = float(np.finfo(np.float16).max) / 2
"""With room for pictures that reach further than those at hand."""
Frames = Sequence[NDArray[np.uint8]]


def to_fp16(model: ModelProto, frames: Frames) -> ModelProto:
    """A CPU computes such a file in fp32 and would never show an overflow, so the values are measured first."""
    if not (peak := _largest_value(model, frames)) < FP16_LIMIT:
        raise GkdError(f"The encoder's values reach {peak:.3g}, too near or past fp16's 65504. Leave out --fp16.")
    others = [node.name for node in model.graph.node if not node.name.startswith(IN_ENCODER)]
    halved = convert_float_to_float16(model, keep_io_types=True, node_block_list=others)
    quantization.onnx_model.ONNXModel(halved).topological_sort()
    return halved


def _largest_value(model: ModelProto, frames: Frames) -> float:
    """Of all that the encoder's nodes read and write."""
    probe = copy.deepcopy(model)
    graph = probe.graph
    floats = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    used = {name for node in graph.node if node.name.startswith(IN_ENCODER) for name in (*node.input, *node.output)}
    del graph.output[:]
    for name in used & floats:
        graph.node.append(helper.make_node("Abs", [name], [f"{name}/size"]))
        graph.node.append(helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/peak"], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, []))
    runtime = Session(probe.SerializeToString()).runtime
    return float(np.max([runtime.run(None, {INPUT: frame}) for frame in frames]))


def quantise_convolutions(model: ModelProto, frames: Frames) -> ModelProto:
    """A CNN has no outlying channels, so one range for each of its maps serves."""
    feeds = iter([{INPUT: frame} for frame in frames])
    own = [node for node in model.graph.node if node.name.startswith(IN_ENCODER)]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "fp32.onnx"))
        quantization.quantize_static(
            source,
            target := Path(folder, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            nodes_to_quantize=[node.name for node in own if node.op_type in ("Conv", "Relu", "Clip", "MaxPool")],
            per_channel=True,
            reduce_range=True,  # Weights of 7 bits, as in `int8.py`.
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(target)
