"""Opening an ONNX file as a model: its weights, its metadata, and the axes of its inputs."""

import json
from collections.abc import Sequence, Sized
from dataclasses import replace
from math import prod
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ....errors import InputError
from ...geometry import MAX_FIELD
from ...model import Model
from ...network import MAX_PARAMETERS
from . import METADATA
from .endings import keep_outputs, take_decision
from .folding import initializers
from .reading import Imported, Reading
from .translate import opset_of, refuse_attention
from .views import channels_first, channels_last

OLDEST_OPSET = 7
MAX_SHARED = 256  # Arrays that are copies of another's bytes in a file of external weights.


def read_model(path: str | Path, outputs: Sequence[int] | None = None) -> Model:
    """Return the model in an `.onnx` file. One that znn exported also brings its task and normalisation rule."""
    return read_graph(path, outputs=outputs).model


def read_graph(
    path: str | Path,
    axes: Sequence[str] | None = None,
    shapes: Sequence[Sequence[int]] | None = None,
    outputs: Sequence[int] | None = None,
) -> Imported:
    """Read an `.onnx` file, with what is known about it from elsewhere. Inputs and outputs count by position.

    axes     each input's axes, such as "nyxc", with space named z, y, x in the file's own order. By default the
             channels come after the batch, or last if only then the convolutions fit, and a last ArgMax or
             threshold becomes the model's step
    shapes   each input's shape, for the axes that the file leaves open; 0 leaves one open
    outputs  the outputs to keep, which must have one size. The default is all the largest
    """
    try:
        graph = _Graph(_load(Path(path)), shapes, outputs)
        if axes:
            graph.check_described(axes)
        decision = None if axes else take_decision(graph.file.graph, graph.constants)
        imported = graph.read(axes) if axes else graph.read_either_way()
        model = _with_metadata(imported.model, graph.file)
        if graph.is_cut and (model.task or model.after):
            raise InputError("Its task or steps concern all its outputs together. Leave out --outputs.")
        if decision:
            step = decision.as_step(imported.outputs[0].axes, model.network.output_channels)
            model = replace(model, after=(*model.after, step))
        ports = dict(zip(outputs, imported.outputs.values(), strict=True)) if outputs else imported.outputs
        return replace(imported, model=model, outputs=ports)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _load(path: Path) -> onnx.ModelProto:
    try:
        file = onnx.load(path, "protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise InputError(f"It is damaged, or is no ONNX file ({error}). Copy or export it again.") from error
    if not (file.graph.node and file.graph.output):
        raise InputError("It holds no network. Copy or export it again.")
    stored = [x for x in file.graph.initializer if x.data_location == x.EXTERNAL]
    places = {tuple(entry.value for entry in x.external_data if entry.key in ("location", "offset")) for x in stored}
    if len(stored) - len(places) > MAX_SHARED or sum(abs(prod(x.dims)) for x in stored) > MAX_PARAMETERS:
        raise InputError(f"It is over the limit of {MAX_PARAMETERS:,} weights, or of {MAX_SHARED} that share a place.")
    try:
        onnx.load_external_data_for_model(file, str(path.absolute().parent))  # Refuses paths that leave the folder.
    except (onnx.checker.ValidationError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"Its weights are in another file, which must lie beside it, whole and under its first name. {error}"
        ) from error
    return file


def _with_metadata(model: Model, file: onnx.ModelProto) -> Model:
    text = next((entry.value for entry in file.metadata_props if entry.key == METADATA), "{}")
    try:
        stored = Model.restore(model.network, json.loads(text))
    except InputError:
        raise
    except (AttributeError, RecursionError, ValueError) as error:
        raise InputError(f"Its metadata '{METADATA}' is damaged ({error}). Export it again.") from error
    return replace(stored, patch=model.patch or stored.patch, fixed_size=model.fixed_size or stored.fixed_size)


class _Graph:
    """A file's graph. `shapes` has the shape of each input, with 0 for an axis that is left open."""

    def __init__(self, file: onnx.ModelProto, shapes: Sequence[Sequence[int]] | None, outputs: Sequence[int] | None):
        self.file, self.is_chosen = file, bool(outputs)
        self.is_cut = bool(outputs) and list(outputs or ()) != list(range(len(file.graph.output)))
        if (opset := opset_of(file)) < OLDEST_OPSET:
            raise InputError(f"It has opset {opset}, and znn reads {OLDEST_OPSET} or later. Export it again.")
        try:
            self.constants = initializers(file.graph)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"Its weights are damaged ({error}). Copy or export it again.") from error
        inputs = [value for value in file.graph.input if value.name not in self.constants]
        self.shapes = {x.name: [max(dim.dim_value, 0) for dim in x.type.tensor_type.shape.dim] for x in inputs}
        if shapes:
            self.check_described(shapes)
            for own, given in zip(self.shapes.values(), shapes, strict=True):
                own[:] = [n or m for n, m in zip(own, given, strict=True)]
        if outputs:
            keep_outputs(file.graph, outputs)
        refuse_attention(file.graph, self.shapes)

    def check_described(self, inputs: Sequence[Sized]) -> None:
        """Refuse axes or shapes that are not as many, or as long, as those of the inputs."""
        own, given = ([len(each) for each in shapes] for shapes in (self.shapes.values(), inputs))
        if own != given:
            raise InputError(f"Its inputs have {own} axes, but are described as having {given}.")

    def read(self, axes: Sequence[str]) -> Imported:
        """Read the graph, whose inputs have these axes."""
        inputs = {}
        for (name, shape), letters in zip(self.shapes.items(), axes, strict=True):
            lengths = dict(zip(letters, shape, strict=False))
            known = len(lengths) == len(letters) == len(shape) and {*"yx"} <= {*letters} <= {*"nczyx"}
            if not known or not lengths.get("c", 1) or max(shape) > MAX_FIELD:
                raise InputError(
                    f"Its input '{name}' has the shape {[n or '?' for n in shape]}. Export it with the axes batch, "
                    f"channels, (z,) y and x, a set number of channels, and no axis over {MAX_FIELD:,}."
                )
            inputs[name] = tuple(lengths.get(letter, 1) for letter in "nczyx"), letters
        return Reading(self.file, self.constants, inputs, self.is_chosen).imported()

    def read_either_way(self) -> Imported:
        """Read the graph with its inputs' channels first, or else last. Only one of the two suits a convolution."""
        shapes = list(self.shapes.values())
        first, last = ([layout(len(shape)) for shape in shapes] for layout in (channels_first, channels_last))
        if not all(len(shape) in (4, 5) and shape[-1] for shape in shapes):
            return self.read(first)
        try:
            return self.read(first)
        except InputError as error:
            if all(shape[1] for shape in shapes) and not any(node.op_type == "Conv" for node in self.file.graph.node):
                raise
            try:
                return self.read(last)
            except InputError:
                if all(0 < shape[1] <= shape[-1] for shape in shapes):  # The shorter axis is the likelier.
                    raise error from None
                raise
