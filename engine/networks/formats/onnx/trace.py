"""What an ONNX graph is translated with: it is followed at one input size, so that every shape is known."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from .... import ops
from ....errors import InputError
from ...geometry import MAX_FIELD
from ...layers import Activation, Constant, Layer, LayerError
from ...layers.base import TYPES, Scope
from ...layers.span import Frame, Span
from ...network import MAX_CHANNELS, MAX_LAYERS, MAX_PARAMETERS
from .views import View, channels_first, channels_last, mixed_up, shape_of, shows, upsampling, view_of

MAX_COMPUTED = 50_000_000  # Values in all the constants that a file has us compute.


@dataclass(frozen=True)
class Tensor:
    """A layer's output, and the view that ONNX has of it."""

    name: str
    node: ops.Node
    frame: Frame
    view: View

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.view)

    @property
    def channels(self) -> int:
        return self.node.shape[1]

    @property
    def size(self) -> tuple[int, ...]:
        return self.node.shape[2:]

    @property
    def letters(self) -> str:
        """A letter for each axis that ONNX sees, or none at all unless those are batch, channels and space."""
        rank, own = len(self.view), "".join(part.letter for axis in self.view for part in axis)
        if not 2 <= rank <= 5:
            return ""
        known = [own] if sorted(own) == sorted(channels_first(rank)) else []  # A Reshape forgets axes of length 1.
        choices = *known, channels_first(rank), channels_last(rank)
        return next((letters for letters in choices if shows(self.view, letters, self.node.shape)), "")

    @property
    def axes(self) -> str:
        """The `letters`, of a tensor that must have them: "ncyx" in a 2D network, or "nyxc" in one from Keras."""
        if not (letters := self.letters):
            raise InputError(mixed_up(self.shape))
        return letters

    def seen_as(self, letters: str) -> "Tensor":
        """Return the same layer's output, as ONNX sees it with these axes."""
        return replace(self, view=view_of(letters, self.node.shape))

    def plain(self) -> "Tensor":
        """Return this tensor, provided that ONNX sees it as batch, channels and space, in that order."""
        letters = channels_first(len(self.axes))
        if not shows(self.view, letters, self.node.shape):
            raise InputError(f"a Transpose has put its input's axes in the order {self.axes}, and it takes {letters}.")
        return self.seen_as(letters)


def triple(values: Sequence[Any], fill: Any = 1) -> Any:
    """Return values for z, y and x, with `fill` for the z that a 2D network lacks."""
    return (fill,) * (3 - len(values)) + tuple(values)


def lift(shape: Sequence[int]) -> tuple[int, ...]:
    """Return a shape of five axes, from batch, channels and up to three of space."""
    return (*shape[:2], *triple(shape[2:]))


def per_channel(array: np.ndarray) -> np.ndarray:
    """Reshape a vector so that it lies along the channels of a 5D tensor."""
    return array.reshape(1, -1, 1, 1, 1)


def compact(array: np.ndarray) -> np.ndarray:
    """Return a constant without the copies that Expand stands for, which take no memory until they are used."""
    return array[(..., *(slice(None if stride else 1) for stride in array.strides))]


def fullest(xs: Iterable[Tensor]) -> Tensor:
    """Return the tensor that the others are broadcast against."""
    return max(xs, key=lambda x: (len(x.view), sum(n > 1 for n in x.shape)))


class Trace:
    """The layers and arrays found so far. `fixed` says that they are right only at the size that was followed."""

    def __init__(self) -> None:
        self.inputs: dict[str, int] = {}
        self.layers: list[Layer] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.tensors: list[Tensor] = []
        self.fixed = False
        self._origins: dict[str, tuple[Any, ...]] = {}
        self._upsampled: dict[tuple[str, View], Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._computed = self._read = 0

    def count_computed(self, values: int) -> None:
        """Count values that are about to be made, though the file does not hold them."""
        self._computed += values
        if self._computed > MAX_COMPUTED:
            raise InputError(f"the constants computed in the graph are over the limit of {MAX_COMPUTED:,} values.")

    def count_expansion(self, array: np.ndarray) -> None:
        self.count_computed(array.size - compact(array).size)

    def count_read(self, constants: Iterable[np.ndarray]) -> None:
        """Count the constants that a node reads, so that one which many nodes share cannot take unbounded time."""
        self._read += sum(compact(array).size for array in constants)
        if self._read > MAX_PARAMETERS:
            raise InputError(f"the constants that the nodes read are over the limit of {MAX_PARAMETERS:,} values.")

    def input(self, shape: tuple[int, ...], letters: str) -> Tensor:
        """Append an input of this n,c,z,y,x shape, which ONNX sees with these axes."""
        name = self._name("input")
        self.inputs[name] = shape[1]
        self.tensors.append(Tensor(name, ops.variable(name, shape), (Span(),) * 3, view_of(letters, shape)))
        return self.tensors[-1]

    def add(
        self, kind: type[Layer], *xs: Tensor, arrays: Mapping[str, np.ndarray] | None = None, **settings: Any
    ) -> Tensor:
        """Append a layer. ONNX sees its output with the axes of the `fullest` input, or with the channels first."""
        if len(self.layers) >= MAX_LAYERS:
            raise InputError(f"the network is over the limit of {MAX_LAYERS} layers.")
        name = self._name(settings.get("function", kind.type))
        try:
            layer = kind(name=name, inputs=tuple(x.name for x in xs), **settings)
            frame = layer.frame(*(x.frame for x in xs))
            self._check_limits(layer.width(*(x.channels for x in xs)), frame)
            node = self._build(layer, xs, arrays or {})
        except LayerError as error:
            raise InputError(error.cause) from error  # The file does not know the layer's name.
        # An axis that was summed over and has grown again follows no input, so it has its exported length only.
        self.fixed |= any(span is None and n > 1 for span, n in zip(frame, node.shape[2:], strict=True))
        letters = (fullest(xs).letters or "nczyx") if xs else "nc"
        self._origins[name] = layer, *xs
        self.layers.append(layer)
        self.tensors.append(Tensor(name, node, frame, view_of(letters, node.shape)))
        return self.tensors[-1]

    def activate(self, x: Tensor, function: str, *args: float) -> Tensor:
        """Apply a function to each value, however ONNX sees them arranged."""
        y = self.add(Activation, x, function=function, args=tuple(map(float, args)))
        return replace(y, view=x.view)

    def origin(self, x: Tensor) -> tuple[Any, ...]:
        """Return the layer that made a tensor, and then its inputs. An input of the network has the layer None."""
        return self._origins.get(x.name, (None,))

    def settled(self, x: Tensor) -> Tensor:
        """Return `x`, or if its view amounts to a pixel shuffle or to repeated voxels, a layer that does that."""
        rank, key = len(x.view), (x.name, x.view)
        if key in self._upsampled or x.letters or rank != len(self.tensors[0].view) or not all(x.frame):
            return self._upsampled.get(key, x)
        for letters in channels_first(rank), channels_last(rank):
            if found := upsampling(x.view, letters, x.node.shape):
                kind, factor = found
                y = self.add(TYPES[kind], x, factor=tuple(map(float, factor)) if kind == "resize" else factor)
                return self._upsampled.setdefault(key, y.seen_as(letters))
        return x

    def constant(self, values: np.ndarray, learned: bool = False) -> Tensor:
        return self.add(Constant, arrays={"value": per_channel(values)}, channels=values.size, learned=learned)

    def of_size(self, size: tuple[int, ...]) -> Tensor | None:
        """Return the latest layer with that z,y,x size, which is where a size baked in at export came from."""
        return next((x for x in reversed(self.tensors) if x.size == size and all(x.frame)), None)

    def is_regular(self, x: Tensor) -> bool:
        """Tell whether `x` has the size that its frame foretells. It may not if a pooling dropped an odd voxel."""
        axes = zip(x.frame, self.tensors[0].size, x.size, strict=True)
        return all(span is None or span.length(n) == length for span, n, length in axes)

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind]}"

    def _check_limits(self, channels: int, frame: Frame) -> None:
        side = max((span.length(n) for span, n in zip(frame, self.tensors[0].size, strict=True) if span), default=1)
        if channels > MAX_CHANNELS or side > MAX_FIELD:
            raise InputError(
                f"its output is over the limit of {MAX_CHANNELS:,} channels or {MAX_FIELD:,} voxels a side."
            )

    def _build(self, layer: Layer, xs: Sequence[Tensor], arrays: Mapping[str, np.ndarray]) -> ops.Node:
        variables = {}
        for key, parameter in layer.parameters(*(x.channels for x in xs)).items():
            if arrays[key].shape != parameter.shape:
                raise InputError(f"its {key} has {arrays[key].size} values, but {prod(parameter.shape)} are needed.")
            self.arrays[f"{layer.name}.{key}"] = arrays[key]
            variables[f"{layer.name}.{key}"] = ops.variable(key, parameter.shape)
        return layer.build(Scope(variables, False, None, None, {}), *(x.node for x in xs))


Value = Tensor | np.ndarray


@dataclass
class Call:
    """One ONNX node with its inputs. Reading an attribute removes it, so any that is left was not understood."""

    trace: Trace
    inputs: list[Any]  # Values, and None for one that is left out.
    attributes: dict[str, Any]
    outputs: int
    opset: int

    def tensor(self) -> Tensor:
        """Return the first input."""
        if not isinstance(self.inputs[0], Tensor):
            raise InputError("its first input must be computed from the image.")
        return self.inputs[0]

    def array(self, index: int, name: str) -> Any:
        """Return an input that must be a constant, or None if it is left out."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, Tensor):
            raise InputError(f"its input '{name}' must be a constant, but is computed from the image.")
        if value is not None:
            self.trace.count_expansion(value)
        return value

    def get(self, name: str, default: Any = None, index: int | None = None) -> Any:
        """Return an attribute as plain data. Later opsets have moved some to the input at `index`."""
        if index is not None and (array := self.array(index, name)) is not None and array.size:
            self.trace.count_computed(array.size)
            return array.tolist()
        return self.attributes.pop(name, default)

    def choice(self, name: str, *supported: Any) -> Any:
        """Return an attribute that must have one of these values. The first is its default."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise InputError(f"{name} = {value} is not supported, only {' or '.join(map(str, supported))}.")
        return value

    def ignore(self, *names: str) -> None:
        for name in names:
            self.get(name)
