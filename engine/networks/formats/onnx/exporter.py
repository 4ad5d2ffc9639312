"""Writing a model as an ONNX file, for GPUs and other tools."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from os.path import exists, expanduser
from pathlib import Path

import onnx
from onnx import helper

from ....base.files import write_atomically
from ....base.options import checked
from ....base.progress import log
from ....base.shared_options import PathName
from ....errors import InputError
from ...loading import ModelSource, load_model
from ...model import Model, to_json
from ...network import Network
from . import METADATA
from .writer import OPSET, GraphWriter, Written


@checked
def export(model: ModelSource, out: PathName, overwrite: bool = False) -> Path:
    """Write `model` to `out`, an `.onnx` file that takes and gives float32 tensors of batch, channels, z, y, x.

    The graph expects normalised intensities. The metadata has the rule as `normalize`, the task as `task`, and
    all the model's settings as JSON under `znn`. Repeating an export succeeds without `overwrite`.
    """
    out = Path(expanduser(out))
    if out.suffix.lower() != ".onnx":
        raise InputError(f"The output {out} must end in .onnx.")
    if not isinstance(model, Model) and out.exists() and exists(source := expanduser(model)) and out.samefile(source):
        raise InputError(f"{out} is the model itself. Choose another name for the output.")
    model = load_model(model)
    content = onnx_content(model)
    if out.exists() and not overwrite and out.read_bytes() != content:
        raise InputError(f"{out} exists. Choose another name, or pass --overwrite.")
    write_atomically(out, content)
    rule = f"by the rule '{model.normalize}'" if model.normalize else "as in training (the model does not say how)"
    log.info("Wrote %s. Normalise its input %s.", out, rule)
    return out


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
