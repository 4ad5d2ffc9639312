"""Following a graph at sizes that suit it, to give a model that runs at any size, or failing that at one."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, prod

import numpy as np
import onnx

from ....base.progress import log
from ....errors import InputError
from ...layers import AveragePool, Mean
from ...model import Model
from .simplify import network_of
from .trace import Tensor, Trace
from .translate import Translation
from .views import merged

TRIAL_SIZE = 1024  # Along an axis that the file leaves open. Only shapes are computed, so it costs nothing.
MAX_TRIALS = 64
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


@dataclass
class Reading:
    """A graph whose inputs have known axes. `size` is their z,y,x size, with 0 for an axis that is left open."""

    file: onnx.ModelProto
    constants: dict[str, np.ndarray]
    inputs: dict[str, tuple[tuple[int, ...], str]]  # The n,c,z,y,x shape of each, and its axes in the file.
    keeps_all: bool  # Otherwise the outputs that are smaller than the rest are left out.

    def __post_init__(self) -> None:
        sizes = {shape[2:] for shape, _ in self.inputs.values()}
        if len(sizes) != 1:
            raise InputError("It must have an input, and all its inputs must have one size.")
        (self.size,) = sizes
        self._latest = Trace()

    def imported(self) -> Imported:
        model, kept = self._at_its_size(self.size) if all(self.size) else self._at_open_size()
        names = [output.name for output in self.file.graph.output]
        inputs = _ports((name, axes, shape[1]) for name, (shape, axes) in self.inputs.items())
        outputs = _ports((names[i], _output_axes(y), y.channels) for i, y in kept.items())
        if len(kept) < len(names):
            log.warning(
                f"Of the network's {len(names)} outputs, those that are smaller than the rest are left out. "
                f"That leaves --outputs {','.join(map(str, kept))}."
            )
        return Imported(model, inputs, dict(zip(kept, outputs, strict=True)))

    def _at_open_size(self) -> tuple[Model, dict[int, Tensor]]:
        """Read a graph that leaves its size open. Like Cellpose's, it may yet pool over all of one fixed size.

        The window of that pooling then gives the size at which the graph was exported.
        """
        try:
            return self._at_any_size()
        except InputError:
            trace = self._latest
            if pools := [y for y in trace.tensors if isinstance(trace.origin(y)[0], AveragePool)]:
                pool, source = trace.origin(pools[-1])
                axes = zip(self.size, source.frame, pool.size, strict=True)
                size = [n or (span and int((side - span.length(0)) * span.step)) or 1 for n, span, side in axes]
                with suppress(InputError):
                    self._follow(size)
                if any(isinstance(layer, Mean) and layer.inputs == pool.inputs for layer in self._latest.layers):
                    return self._at_its_size(tuple(size))
            raise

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

    def _at_its_size(self, size: tuple[int, ...]) -> tuple[Model, dict[int, Tensor]]:
        trace, outputs = self._follow(size)
        network = network_of(trace, [y.name for y in outputs.values()])
        if trace.is_regular(next(iter(outputs.values()))):
            return Model(network, patch=size, fixed_size=trace.fixed), outputs
        if trace.fixed:
            raise InputError("Its poolings drop odd voxels at its exported size. Export it at one that they divide.")
        return Model(network, patch=network.geometry.legal(size, "down")), outputs

    def _follow(self, size: Sequence[int], translation: Translation | None = None) -> tuple[Trace, dict[int, Tensor]]:
        """Return the trace, and by position the outputs that are wanted. Deep supervision's coarser ones are not."""
        translation = translation or self._start(size)
        self._latest = translation.trace
        outputs = translation.outputs()
        tensors = {i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and translation.trace.origin(y)[0]}
        if len(tensors) < len(outputs):
            raise InputError("One of its outputs is a constant or the input itself. Choose others with --outputs.")
        finest = max((y.size for y in tensors.values()), key=prod)
        kept = {i: y for i, y in tensors.items() if y.size == finest}
        if self.keeps_all and len(kept) < len(tensors):
            raise InputError("The chosen outputs must have one size. Predict the smaller ones by themselves.")
        return translation.trace, kept

    def _start(self, size: Sequence[int]) -> Translation:
        given = {name: ((shape[0] or 1, shape[1], *size), axes) for name, (shape, axes) in self.inputs.items()}
        return Translation(self.file, self.constants, given)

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
