"""Writing a model as an ONNX file, for GPUs and other tools."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

import onnx
from onnx import helper

from ....errors import InputError
from ...model import Model, to_json
from ...network import Network
from . import METADATA
from .writer import OPSET, GraphWriter, Written


def onnx_content(model: Model) -> bytes:
    """Return the ONNX file of a model's network, with the model's settings as its metadata."""
    if model.folds or model.previous:
        raise InputError("An ONNX file holds one network, but this model has several folds or stages.")
    file = to_onnx(model.network, ("batch", *_declared_size(model)))
    geometry = model.network.geometry
    settings = {
        METADATA: to_json(_shareable(model).describe()).decode(),
        "normalize": model.normalize,
        "task": model.task,
        "smallest_input": ",".join(map(str, geometry.smallest)),
        "input_step": ",".join(map(str, geometry.stride)),
    }
    helper.set_model_props(file, {key: value for key, value in settings.items() if value})
    return file.SerializeToString()


def _shareable(model: Model) -> Model:
    """Return the model without its record of validation volumes, which holds paths on the user's machine."""
    if not isinstance(data := model.details.get("data"), dict):
        return model
    return replace(model, details=model.details | {"data": data | {"scored": []}})


def _declared_size(model: Model) -> Sequence[int | str]:
    if model.patch and model.fixed_size:
        return model.patch
    by_section = model.patch and model.patch[0] == 1 and model.network.patch_statistics
    return (1 if by_section else "z"), "y", "x"


def to_onnx(network: Network, shape: Sequence[int | str]) -> onnx.ModelProto:
    """Translate a network to an ONNX graph.

    `shape` has a size or a name for the batch, z, y and x. It may leave out z if no layer looks along it.
    """
    batch, *space = shape
    writer = GraphWriter(network.arrays, len(space))
    made = writer.write(network.layers, {name: Written(name, count) for name, count in network.inputs.items()})
    writer.nodes += [helper.make_node("Identity", [made[name].name], [name]) for name in network.outputs]

    def declare(name: str, batch: int | str | None, space: Sequence[int | str | None]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, network.widths[name], *space])

    inputs = [declare(name, batch, space) for name in network.inputs]
    outputs = [declare(name, None, [None] * len(space)) for name in network.outputs]
    graph = helper.make_graph(writer.nodes, "znn", inputs, outputs, writer.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model_gen_version(
        graph, opset_imports=opsets, producer_name="znn", producer_version=version("znn")
    )
