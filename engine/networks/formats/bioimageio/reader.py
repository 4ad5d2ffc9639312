"""Opening a bioimage.io package as a model. Its inputs are joined along the channels, and so are its outputs."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from tokenize import TokenError

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ....base.progress import log
from ....errors import InputError
from ...model import Model
from ...network import MAX_PARAMETERS
from ...steps import Binarize, Reorient, SlidingWindow, ToLabels
from ..archive import check_name
from ..onnx.importer import read_graph
from ..onnx.reading import Imported
from . import yamlfile
from .brightness import remove_brightness
from .description import PackageEntry, TensorEntry, parse_description
from .files import PackageFiles, local_name, open_package
from .packaged import packaged
from .processing import TensorSteps, joined
from .whole import after_steps, whole_output

MAX_WEIGHT_BYTES = 4 * MAX_PARAMETERS
MAX_TEST_BYTES = 1 << 28
MAX_RUN_VALUES = 1 << 24  # A larger test is not run, since it would have to fit in memory whole.


def read_package(path: Path, outputs: Sequence[int] | None = None) -> Model:
    """Return the model in a zip, a folder, or the folder of a description, with the `outputs` at these positions."""
    try:
        with open_package(path) as files:
            data = yamlfile.parse_yaml(files.read(files.description, yamlfile.MAX_BYTES), files.description)
            return _OpenPackage(files, parse_description(data), outputs).model()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its files and their permissions.") from error
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from error


@dataclass
class _OpenPackage:
    """A package's files with its description. The network has space in the order of the tensors' own axes."""

    files: PackageFiles
    entry: PackageEntry
    outputs: Sequence[int] | None

    def model(self) -> Model:
        first = self.entry.inputs[0]
        for tensor in (*self.entry.inputs, *self.entry.outputs):
            if tensor.space != first.space:
                raise InputError(
                    f"Its tensors {first.id!r} and {tensor.id!r} have the axes {first.space} and {tensor.space}, and "
                    "znn needs the same spatial axes in all. Run it with bioimageio.core."
                )
        model = self._likelier(self._with_steps(False), self._with_steps(True))
        about = {"input_axes": first.axes, "package": self.entry.name, "format": f"bioimage.io {self.entry.version}"}
        if self._is_as_exported(model):
            return replace(self._imported.model, details=about)
        model = self._with_patches(model)
        if model.network.output_channels == 1 and isinstance(last := (None, *model.after)[-1], Binarize):
            labels = ToLabels(values=(0, 1), threshold=float(np.ravel(last.threshold)[0]))
            model = replace(model, after=(*model.after[:-1], labels))
        return replace(model, normalize=None if model.before else "none", details=about)

    def _is_as_exported(self, model: Model) -> bool:
        """Tell whether the package's steps are just those that znn wrote for the model in the ONNX file's metadata."""
        with suppress(InputError, LookupError, ValueError, ZeroDivisionError):
            exported = packaged(self._imported.model)
            return (exported.before, exported.after) == (model.before, model.after)
        return False

    @cached_property
    def _imported(self) -> Imported:
        """The network, at any size if it allows that."""
        inputs = self.entry.inputs
        axes = [_in_own_order(tensor) for tensor in inputs]
        with TemporaryDirectory(prefix="znn-") as folder:
            path = self._copy_weights(Path(folder))
            try:
                with suppress(InputError):
                    if not inputs[0].is_fixed:
                        return read_graph(
                            path, axes, [self._shape(tensor, (0, 0, 0)) for tensor in inputs], self.outputs
                        )
                return read_graph(path, axes, [self._shape(tensor, self._size) for tensor in inputs], self.outputs)
            except InputError as error:
                raise InputError(str(error).replace(str(path), path.name)) from error

    def _shape(self, tensor: TensorEntry, size: Sequence[int]) -> list[int]:
        """Return the shape of an input with this size in space."""
        sides = iter(size[-len(tensor.space) :])
        pairs = zip(tensor.axes, tensor.sizes, strict=True)
        return [1 if axis == "n" else own if axis == "c" else next(sides) for axis, own in pairs]

    @cached_property
    def _size(self) -> tuple[int, ...]:
        """The input's size in space: its only one, or else that of the test input, or else the smallest."""
        first = self.entry.inputs[0]
        test = None if first.is_fixed else self._test_array(first)
        return first.in_space(first.sizes if test is None else test.shape, 1)

    def _copy_weights(self, folder: Path) -> Path:
        """Copy the ONNX file and the files that it names, so that its reader meets no link and no other file."""
        entry = self.entry.onnx
        content = self.files.read(entry.source, MAX_WEIGHT_BYTES, entry.sha256)
        name, room = local_name(entry.source), MAX_WEIGHT_BYTES
        file = onnx.ModelProto()
        with suppress(DecodeError):  # The reader of the copy reports that.
            file.ParseFromString(content)
        has_steps = any(tensor.processing for tensor in (*self.entry.inputs, *self.entry.outputs))
        if not has_steps and remove_brightness(file):
            content = file.SerializeToString()
        (path := folder / posixpath.basename(name)).write_bytes(content)
        for location in _external_files(file.graph):
            check_name(location, "Its ONNX file")
            source, digest = posixpath.join(posixpath.dirname(name), location), None
            if (listed := entry.external_data) and posixpath.basename(local_name(listed.source)) == location:
                source, digest = listed.source, listed.sha256
            data = self.files.read(source, room, digest)
            room -= len(data)
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            (folder / location).write_bytes(data)
        return path

    def _with_steps(self, as_core: bool) -> Model:
        """Return the network between the package's steps. `as_core` is as for `TensorSteps`."""
        entry, imported = self.entry, self._imported
        if max(imported.outputs) >= len(entry.outputs):
            raise InputError("Its ONNX file has more outputs than it describes. Check it with `bioimageio test`.")
        inputs = {tensor.id: port.channels for tensor, port in zip(entry.inputs, imported.inputs, strict=True)}
        space, is_old = entry.inputs[0].space, entry.version.startswith("0.4")
        turn = dict(zip(space, "zyx"[-len(space) :], strict=True))
        before = joined([TensorSteps(x, inputs[x.id], inputs, True, is_old, {}, as_core) for x in entry.inputs])
        outputs = [(entry.outputs[i], port.channels) for i, port in imported.outputs.items()]
        after = joined([TensorSteps(*each, inputs, False, is_old, turn, as_core) for each in outputs])
        z, y, x = map("zyx".index, f"z{space}"[-3:])
        turned = () if (z, y, x) == (0, 1, 2) else (Reorient(order=(z, y, x)),)
        model = replace(imported.model, before=(*before, *turned), after=after, intensities=None, window=None)
        model.check_steps()
        return model

    def _likelier(self, as_written: Model, as_core: Model) -> Model:
        """Choose the reading of the steps that comes nearer to the test output. Without a test, it is as written."""
        if (as_written.before, as_written.after) == (as_core.before, as_core.after):
            return as_written
        image = self._test_volume(self.entry.inputs, "czyx")
        if image is None or len(image) != as_written.image_channels:
            return as_written
        seen, seen_by_core = (after_steps(model.before, image, image) for model in (as_written, as_core))
        if as_written.after == as_core.after and np.allclose(seen, seen_by_core, 1e-5, 1e-5):
            return as_written
        outputs, geometry = [self.entry.outputs[i] for i in self._imported.outputs], as_written.network.geometry
        wanted = self._test_volume(outputs, "c" + f"z{outputs[0].space}"[-3:])
        size = seen.shape[1:]
        shape = (as_written.network.output_channels, *geometry.output_shape(size))
        if wanted is None or geometry.legal(size) != size or wanted.shape != shape:
            return as_written
        error, error_of_core = (np.abs(whole_output(model, image) - wanted).mean() for model in (as_written, as_core))
        if not error_of_core < error / 2:
            return as_written
        log.info("The package's test output shows that bioimageio.core departs from its steps as written. So will znn.")
        return as_core

    def _with_patches(self, model: Model) -> Model:
        """Give a network that must be blended its patch, and an overlap that covers the halo."""
        if not (model.network.patch_statistics or model.fixed_size):
            return model
        patch = model.patch or model.network.geometry.legal(self._size)
        output = self.entry.outputs[min(self._imported.outputs)]
        overlap = max(2 * halo / side for halo, side in zip(output.in_space(output.halo, 0), patch, strict=True))
        window = SlidingWindow(overlap=min(overlap, 0.5)) if overlap > SlidingWindow.overlap else None
        return replace(model, patch=patch, window=window)

    def _test_array(self, tensor: TensorEntry) -> np.ndarray | None:
        """Return a tensor's test array, if the package holds one with its axes."""
        if not (tensor.test and self.files.has(tensor.test.source)):
            return None
        content = self.files.read(tensor.test.source, MAX_TEST_BYTES, tensor.test.sha256)
        try:
            array = np.lib.format.read_array(BytesIO(content), allow_pickle=False)
        except (ValueError, MemoryError, OverflowError, SyntaxError, TokenError, TypeError) as error:
            raise InputError(f"The test array of {tensor.id!r} is damaged. Download the package again.") from error
        return array if array.ndim == len(tensor.axes) and array.size and array.dtype.kind in "biuf" else None

    def _test_volume(self, tensors: Sequence[TensorEntry], order: str) -> np.ndarray | None:
        """Return the first sample of some tensors' test arrays, joined along the channels, with axes in this order."""
        parts = []
        for tensor in tensors:
            if (array := self._test_array(tensor)) is None or array.size * len(tensors) > MAX_RUN_VALUES:
                return None
            axes = tensor.axes + "".join(set("nczyx") - set(tensor.axes))
            parts.append(np.einsum(f"{axes}->n{order}", array.reshape(array.shape + (1,) * (5 - array.ndim)))[0])
        return np.concatenate(parts, dtype=np.float32) if len({part.shape[1:] for part in parts}) == 1 else None


def _in_own_order(tensor: TensorEntry) -> str:
    """Return a tensor's axes with space named z, y and x in the order in which it has them."""
    return tensor.axes.translate(str.maketrans(tensor.space, "zyx"[-len(tensor.space) :]))


def _external_files(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the other files that hold a graph's weights."""
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    return sorted({str(entry.value) for x in tensors for entry in x.external_data if entry.key == "location"})
