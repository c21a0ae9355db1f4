"""Translating a policy's step to ONNX, and writing it."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18
from torch import nn
from torch.export import Dim, ExportedProgram

from everlearn.agent.export.env_mapping import EnvMapping
from everlearn.agent.export.policy_step import PolicyStep
from everlearn.core.errors import UsageError
from everlearn.core.files import create_directory, write_atomically
from everlearn.policies.preprocessor import Preprocessor

_ONNX: Any = opset18
_MODEL_DESCRIPTION = (
    "One step of a greedy policy. Every tensor starts with a batch axis. The metadata entry "
    "env_interface is JSON. For each of its `inputs`, take the value that `source` names, follow "
    "the keys in `path`, and select `indices`, where these are present. The sources are the env's "
    "observation, its info['action_mask'], its last reward (0 after a reset), and the state: "
    "zeros after a reset, then the second output. Pass the output that `action_output` names to "
    "the env's step(); for a Dict or Tuple action, `action_output` is nested like the action."
)


def write_onnx(
    preprocessor: Preprocessor, network: nn.Module, mapping: EnvMapping, path: Path
) -> None:
    """Write one file, with the weights in it."""
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Name a file, such as {path / 'policy.onnx'}.")
    create_directory(path.parent)
    step = PolicyStep(preprocessor, network, mapping)
    try:
        with _suppress_exporter_output():
            model = _convert_to_onnx(_trace_policy(step))
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = str(cause).strip().partition("\n")[0]
        raise UsageError(
            f"The network cannot be written as ONNX ({type(cause).__name__}: {summary}). Layers "
            "must use operations that ONNX has, and must not branch on the values of tensors."
        ) from error
    _name_inputs_and_outputs(model, step)
    passes.ClearMetadataAndDocStringPass()(model)  # Stack traces, with this machine's paths.
    model.doc_string = _MODEL_DESCRIPTION
    model.metadata_props["env_interface"] = json.dumps(step.describe_env_interface())
    write_atomically(path, onnx_ir.to_proto(model).SerializeToString())


def _trace_policy(step: PolicyStep) -> ExportedProgram:
    def create_example_inputs(batch_size: int) -> tuple[list[torch.Tensor]]:
        return (
            [torch.zeros(batch_size, *p.shape, dtype=p.torch_dtype) for p in step.inputs.values()],
        )

    try:
        return torch.export.export(
            step, create_example_inputs(2), dynamic_shapes=([{0: Dim.DYNAMIC}] * len(step.inputs),)
        )
    except Exception:  # A user's layer may work for a fixed number of rows only.
        return torch.export.export(step, create_example_inputs(1))


def _convert_to_onnx(program: ExportedProgram) -> onnx_ir.Model:
    onnx_program = torch.onnx.export(
        program,
        opset_version=_ONNX.version,
        custom_translation_table={
            torch.ops.aten.adaptive_avg_pool2d.default: _translate_adaptive_pool,
            torch.ops.aten.copysign.Tensor: _translate_copysign,
        },
        verbose=False,
    )
    assert onnx_program is not None
    return onnx_program.model


def _translate_adaptive_pool(image: Any, output_size: Sequence[int]) -> Any:
    """Pool with two matrix products. Torch's translation has a node per pixel of a window."""
    row_weights, column_weights = (
        nn.functional.adaptive_avg_pool1d(torch.eye(side), size).numpy()
        for side, size in zip(image.shape[-2:], output_size, strict=True)
    )
    rows = _ONNX.MatMul(_ONNX.Constant(value=onnx_ir.tensor(row_weights.T.copy())), image)
    return _ONNX.MatMul(rows, _ONNX.Constant(value=onnx_ir.tensor(column_weights)))


def _translate_copysign(magnitude: Any, sign: Any) -> Any:
    is_negative = _ONNX.Less(sign, _ONNX.Sub(sign, sign))
    return _ONNX.Where(is_negative, _ONNX.Neg(_ONNX.Abs(magnitude)), _ONNX.Abs(magnitude))


def _name_inputs_and_outputs(model: onnx_ir.Model, step: PolicyStep) -> None:
    graph_values = [*model.graph.inputs, *model.graph.outputs]
    for graph_value, name in zip(
        graph_values, [*step.input_names, *step.output_names], strict=True
    ):
        graph_value.name = name
        if graph_value.shape is not None and graph_value.shape.is_dynamic(0):
            graph_value.shape = onnx_ir.Shape(["batch", *graph_value.shape[1:]])
    passes.NameFixPass()(model)  # An inner value may have had one of these names.


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Suppress the exporter's logs and warnings, which concern only its internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
