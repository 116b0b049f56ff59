"""Write, shrink and run ONNX files."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy import ndarray
from torch import nn

from asr.support.errors import InputError, RunError
from asr.support.imports import import_extra

Axes = dict[int, str]  # The names of a tensor's axes that may have any size.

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
    """`inputs` has an example of each, whose free axes are longer than 1."""
    optimizer = library("onnxscript.optimizer")
    examples = tuple(torch.from_numpy(example) for example, _ in inputs.values())
    axes = {name: own for name, (_, own) in inputs.items()}
    try:
        with _quiet():
            program = torch.onnx.export(
                graph.eval(),
                examples,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=tuple(axes.values()),
                opset_version=_OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(
            f"torch.export cannot follow this model: {reason}\nMake its forward pass free of "
            "branches and shapes that depend on a tensor's values."
        ) from None
    model = cast(Any, program).model
    with _quiet():
        optimizer.optimize(model, output_size_limit=_LARGEST_FOLDED)
    for value, free in zip(model.graph.outputs, outputs.values()):
        value.shape = type(value.shape)([free.get(n, dim) for n, dim in enumerate(value.shape)])
    model.metadata_props.update({key: str(value) for key, value in metadata.items()})
    _save(model, path)


def _save(model: Any, path: Path) -> None:
    # The exporter notes each node's source line, with the paths of this machine.
    for node in model.graph.all_nodes():
        for part in node, *node.outputs:
            part.metadata_props.clear()
    model.graph.metadata_props.clear()
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    beside = f"{path.name}.data" if size > _LARGEST_FILE else None
    library("onnxscript").ir.save(model, path, external_data=beside)


def to_int8(path: Path) -> None:
    """Products with weights run in integers. Other large weights are only stored so."""
    onnx, quantization = library("onnx"), library("onnxruntime.quantization")
    model = onnx.load(path)
    del model.graph.value_info[:]
    # A spectrum spans far more than 8 bits.
    mel = [node.name for node in model.graph.node if node.input and "filters" in node.input[-1]]
    beside = path.with_name(f"{path.name}.data")
    beside.unlink(missing_ok=True)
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
    """The weights of convolutions and recurrent layers, which in integers would run slower."""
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


class OnnxSession:
    def __init__(self, path: Path) -> None:
        runtime = library("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        with _explained():
            self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])

    def run(self, *inputs: ndarray) -> list[ndarray]:
        names = [each.name for each in self._session.get_inputs()]
        with _explained():
            return self._session.run(None, dict(zip(names, inputs, strict=True)))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class.
        raise RunError(f"The export fails in onnxruntime: {error}") from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What the exporters doubt, the check of the export settles."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
