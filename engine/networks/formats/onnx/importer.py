"""Reading an ONNX file as a model that runs at any size, or failing that at the size it was exported with."""

import json
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from math import ceil, prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ....base.progress import log
from ....errors import InputError
from ...geometry import MAX_FIELD
from ...model import Model
from ...network import MAX_PARAMETERS
from . import METADATA
from .folding import initializers
from .simplify import network_of
from .trace import Tensor, Trace
from .translate import Translation, opset_of, refuse_attention
from .views import channels_first, channels_last, merged

OLDEST_OPSET = 7
TRIAL_SIZE = 1024  # Along an axis that the file leaves open. Only shapes are computed, so it costs nothing.
MAX_TRIALS = 64
MAX_SHARED = 256  # Arrays that are copies of another's bytes in a file of external weights.
_ONE_SIZE = "Its layers depend on the input's size, which it leaves open. Export it at one size."


@dataclass(frozen=True)
class Port:
    """An input or output of an ONNX file, and the model's channels that hold it."""

    name: str
    axes: str  # A letter of "nczyx" for each axis in the file, or "1" for a further axis of length 1.
    channels: range


@dataclass(frozen=True)
class Imported:
    """A file's model, which has all its inputs joined along the channels, and its outputs too."""

    model: Model
    inputs: tuple[Port, ...]
    outputs: dict[int, Port]  # By their position in the file. Those that were left out are missing.


def read_model(path: str | Path) -> Model:
    """Return the model in an `.onnx` file. One that znn exported also brings its task and normalisation rule."""
    return read_graph(path).model


def read_graph(
    path: str | Path,
    axes: Sequence[str] | None = None,
    shapes: Sequence[Sequence[int]] | None = None,
    outputs: Sequence[int] | None = None,
) -> Imported:
    """Read an `.onnx` file, with what is known about it from elsewhere. Inputs and outputs count by position.

    axes     each input's axes, such as "nyxc", with space named z, y, x in the file's own order. By default the
             channels come after the batch, or last if only then the convolutions fit
    shapes   each input's shape, for the axes that the file leaves open; 0 leaves one open
    outputs  the outputs to keep, which must have one size. The default is all the largest
    """
    try:
        graph = _Graph(_load(Path(path)), shapes, outputs)
        if axes:
            graph.check_described(axes)
        imported = graph.read(axes) if axes else graph.read_either_way()
        return replace(imported, model=_with_metadata(imported.model, graph.file))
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
        self.file, self.wanted = file, outputs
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
        if outputs and not set(outputs) <= set(range(len(file.graph.output))):
            raise InputError(f"It has {len(file.graph.output)} outputs, but is described as having more.")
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
            known = len(shape) in (4, 5) and sorted(letters) == sorted(channels_first(len(shape)))
            if not known or not lengths["c"] or max(shape) > MAX_FIELD:
                raise InputError(
                    f"Its input '{name}' has the shape {[n or '?' for n in shape]}. Export it with the axes batch, "
                    f"channels, (z,) y and x, a set number of channels, and no axis over {MAX_FIELD:,}."
                )
            inputs[name] = tuple(lengths.get(letter, 1) for letter in "nczyx"), letters
        return _Reading(self, inputs).imported()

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


class _Reading:
    """A graph whose inputs have known axes. `size` is their z,y,x size, with 0 for an axis that is left open."""

    def __init__(self, graph: _Graph, inputs: dict[str, tuple[tuple[int, ...], str]]) -> None:
        self.graph, self.inputs = graph, inputs
        sizes = {shape[2:] for shape, _ in inputs.values()}
        if len(sizes) != 1:
            raise InputError("It must have an input, and all its inputs must have one size.")
        (self.size,) = sizes

    def imported(self) -> Imported:
        model, kept = self._at_its_size() if all(self.size) else self._at_any_size()
        names = [output.name for output in self.graph.file.graph.output]
        inputs = _ports((name, axes, shape[1]) for name, (shape, axes) in self.inputs.items())
        outputs = _ports((names[i], _output_axes(y), y.channels) for i, y in kept.items())
        if not self.graph.wanted and (left := len(names) - len(kept)):
            log.warning("%d of the network's outputs are smaller than the rest, and are left out.", left)
        return Imported(model, inputs, dict(zip(kept, outputs, strict=True)))

    def _at_any_size(self) -> tuple[Model, dict[int, Tensor]]:
        size, trace, outputs = self._follow_evenly()
        if trace.fixed:
            raise InputError(_ONE_SIZE)
        network = network_of(trace, [y.name for y in outputs.values()])
        larger = [n + (not given) * s for n, given, s in zip(size, self.size, network.geometry.stride, strict=True)]
        try:
            other = self._follow(larger)[0]
        except InputError as error:
            raise InputError(_ONE_SIZE) from error
        if other.layers != trace.layers or not all(np.array_equal(a, other.arrays[k]) for k, a in trace.arrays.items()):
            raise InputError(_ONE_SIZE)
        return Model(network), outputs

    def _at_its_size(self) -> tuple[Model, dict[int, Tensor]]:
        trace, outputs = self._follow(self.size)
        network = network_of(trace, [y.name for y in outputs.values()])
        if trace.is_regular(next(iter(outputs.values()))):
            return Model(network, patch=self.size, fixed_size=trace.fixed), outputs
        if trace.fixed:
            raise InputError("Its poolings drop odd voxels at its exported size. Export it at one that they divide.")
        return Model(network, patch=network.geometry.legal(self.size, "down")), outputs

    def _follow(self, size: Sequence[int], translation: Translation | None = None) -> tuple[Trace, dict[int, Tensor]]:
        """Return the trace, and by position the outputs that are wanted. Deep supervision's coarser ones are not."""
        translation = translation or self._start(size)
        outputs = translation.outputs()
        positions = self.graph.wanted or range(len(outputs))
        tensors = {i: y for i in positions if isinstance(y := outputs[i], Tensor) and translation.trace.origin(y)[0]}
        if len(tensors) < len(positions):
            raise InputError("One of its outputs is a constant or the input itself. Export it without that.")
        finest = max((y.size for y in tensors.values()), key=prod)
        return translation.trace, {i: y for i, y in tensors.items() if self.graph.wanted or y.size == finest}

    def _start(self, size: Sequence[int]) -> Translation:
        given = {name: ((shape[0] or 1, shape[1], *size), axes) for name, (shape, axes) in self.inputs.items()}
        return Translation(self.graph.file, self.graph.constants, given)

    def _follow_evenly(self) -> tuple[list[int], Trace, dict[int, Tensor]]:
        """Grow the open axes until every pooling divides them: at other sizes, crops take up the odd voxels."""
        size = [n or TRIAL_SIZE for n in self.size]
        for _ in range(MAX_TRIALS):
            translation = self._start(size)
            try:
                result = self._follow(size, translation)
            except InputError:
                if not any(self._shortfall(translation.trace, size)):
                    raise
            if not any(shortfall := self._shortfall(translation.trace, size)):
                return size, *result
            size = [n + more for n, more in zip(size, shortfall, strict=True)]
        raise InputError("No input size divides evenly in all its layers. Export it at one size.")

    def _shortfall(self, trace: Trace, size: Sequence[int]) -> list[int]:
        """Return the voxels that each open axis lacks for the first layer that does not divide it."""
        for tensor in trace.tensors:
            axes = zip(tensor.frame, size, self.size, strict=True)
            lacking = [ceil(-span.length(n) % 1 * span.step) if span and not given else 0 for span, n, given in axes]
            if any(lacking):
                return lacking
        return [0, 0, 0]


def _output_axes(y: Tensor) -> str:
    """Return an output's axes. Those of length 1 may have been dropped or added, but space must be in its order."""
    views = y.view, y.seen_as("nczyx").view, y.seen_as("nzyxc").view
    own, *allowed = ([parts for parts in map(merged, view) if parts] for view in views)
    if own not in allowed:
        raise InputError("It ends in a Transpose or Reshape. Export it with outputs of batch, channels and space.")
    return y.letters or "".join(part[0].letter if (part := merged(axis)) else "1" for axis in y.view)


def _ports(tensors: Iterable[tuple[str, str, int]]) -> tuple[Port, ...]:
    """Return the ports of tensors, given by name, axes and number of channels, that are joined along the channels."""
    ports, start = [], 0
    for name, axes, channels in tensors:
        ports.append(Port(name, axes, range(start, start := start + channels)))
    return tuple(ports)
