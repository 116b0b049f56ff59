"""Write, shrink and run ONNX files."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy import ndarray
from torch import nn

from asr.support.errors import InputError, RunError
from asr.support.imports import import_extra

Axes = dict[int, str]  # The names of a tensor's axes that may have any size.
Graph = Callable[..., list[ndarray]]  # Runs a loaded file on its inputs, in their order.

BATCH: Axes = {0: "batch"}

_OPSET = 18
# A larger constant, such as the Fourier transform's, stays a formula until the file is loaded.
_LARGEST_FOLDED = 1024
_LARGEST_FILE = 1.9 * 2**30  # Above this, the weights lie in a file beside the graph.


def library(name: str) -> Any:
    return import_extra(name, "onnx", "asr.export")


def write_graph(
    graph: nn.Module,
    inputs: Mapping[str, tuple[ndarray, Axes]],
    outputs: Mapping[str, Axes],
    path: Path,
    metadata: Mapping[str, object] = {},
) -> None:
    """Trace and save a graph. `inputs` holds examples, whose free axes must be longer than 1."""
    optimizer = library("onnxscript.optimizer")
    examples = tuple(torch.from_numpy(example) for example, _ in inputs.values())
    try:
        with _quiet():
            program = torch.onnx.export(
                graph.eval(),
                examples,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=tuple(axes for _, axes in inputs.values()),
                opset_version=_OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
            model = cast(Any, program).model
            optimizer.optimize(model, output_size_limit=_LARGEST_FOLDED)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(
            f"torch.export cannot follow this model: {reason}\nMake its forward pass free of "
            "branches and shapes that depend on a tensor's values."
        ) from None
    for value, free in zip(model.graph.outputs, outputs.values()):
        value.shape = type(value.shape)([free.get(n, dim) for n, dim in enumerate(value.shape)])
    model.metadata_props.update({key: str(value) for key, value in metadata.items()})
    # The exporter notes each node's source line, which would publish local paths.
    for node in model.graph.all_nodes():
        for part in node, *node.outputs:
            part.metadata_props.clear()
    model.graph.metadata_props.clear()
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    data_file = f"{path.name}.data" if size > _LARGEST_FILE else None
    library("onnxscript").ir.save(model, path, external_data=data_file)


def to_int8(path: Path) -> None:
    """Quantise a file. Matrix products run in integers; other large weights are only stored so."""
    onnx, quantization = library("onnx"), library("onnxruntime.quantization")
    model = onnx.load(path)
    del model.graph.value_info[:]
    # A spectrum spans far more than 8 bits.
    mel = [node.name for node in model.graph.node if node.input and "filters" in node.input[-1]]
    data_file = path.with_name(f"{path.name}.data")
    data_file.unlink(missing_ok=True)
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > 3 * _LARGEST_FILE
    _store_as_bytes(model, onnx)
    with _quiet():
        quantization.quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=mel,
            per_channel=True,
            weight_type=quantization.QuantType.QUInt8,  # Signed ones overflow on AVX2.
            use_external_data_format=is_large,
        )


def _store_as_bytes(model: Any, onnx: Any) -> None:
    """Store convolutional and recurrent weights in int8, but run them in float, which is faster."""
    graph, as_tensor = model.graph, onnx.numpy_helper.from_array
    multiplied = {name for node in graph.node if node.op_type == "MatMul" for name in node.input}
    for tensor in list(graph.initializer):
        if (name := tensor.name) in multiplied or "model." not in name:
            continue
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.ndim < 2 or values.size < _LARGEST_FOLDED:
            continue
        scales = abs(values).max(tuple(range(1, values.ndim)), keepdims=True) / 127 + 1e-20
        tensor.CopyFrom(as_tensor((values / scales).round().astype(np.int8), f"{name}.bytes"))
        graph.initializer.append(as_tensor(scales, f"{name}.scales"))
        make = onnx.helper.make_node
        graph.node.insert(0, make("Mul", [f"{name}.floats", f"{name}.scales"], [name]))
        graph.node.insert(0, make("Cast", [tensor.name], [f"{name}.floats"], to=1))


def load_graph(path: Path) -> Graph:
    runtime = library("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    with _as_run_error():
        session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return _as_run_error()(lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))))


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class.
        raise RunError(f"The export fails in onnxruntime: {error}") from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporters' warnings, since the export is checked against PyTorch afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
