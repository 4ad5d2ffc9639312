"""Writing a model as a bioimage.io package of format 0.5, with ONNX weights."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from io import BytesIO
from math import ceil
from typing import Any

import numpy as np
from onnx import helper
from ruamel.yaml import YAML
from scipy.ndimage import gaussian_filter

from ....errors import InputError
from ...model import Model, to_json
from ..onnx import METADATA
from ..onnx.exporter import to_onnx
from ..onnx.writer import OPSET
from .packaged import is_flat, packaged, processing_of
from .whole import whole_output

FORMAT_VERSION = "0.5.3"  # An early one, so that older programs read it.
MOST_HALO = {"yx": 128, "zyx": 16}
"""In voxels. A tile must be wider than two halos, and ilastik refuses an image that is smaller than a tile."""
_LEAST_TEST = {"yx": 128, "zyx": 32}  # Voxels along each axis of the test input.
_FAINTEST = 1e-4  # bioimageio.spec refuses a test array that lies wholly within this of 0.
_README = """\
# {name}

{description}

- Input: {inputs} channel(s), with axes {space}{voxels}.
- Output: {outputs}.

## Validation

The test input is {test}. The test output shows that a program runs the model rightly, and not how good the model is.
"""
Sampler = Callable[[tuple[int, ...]], np.ndarray]


@dataclass
class PackageWriter:
    """Makes the package of a `trained` model. `sample` gives a real c,z,y,x image of a z,y,x size, for its test."""

    trained: Model
    name: str
    author: str | None = None
    license: str | None = None  # An SPDX identifier. znn chooses none, since that would grant rights for the user.
    sample: Sampler | None = None

    def __post_init__(self) -> None:
        if self.license and not re.fullmatch(r"[A-Za-z0-9.+-]+", self.license):
            raise InputError("--license takes an identifier from https://spdx.org/licenses, such as CC-BY-4.0 or MIT.")
        if {"/", "\\"} & set(self.author or ""):
            raise InputError("bioimage.io allows no slash in an author's name. Give --author without it.")
        self.model = model = packaged(self.trained)
        self._geometry = model.network.geometry
        self.space = "yx" if is_flat(self.trained) else "zyx"
        self._steps = processing_of(model.before, self.space), processing_of(model.after, self.space)
        self._has_one_size = self.trained.fixed_size or self.trained.network.patch_statistics
        self.name = re.sub(r"[^A-Za-z0-9_+\-() ]", "_", f"{self.name} (znn)")[-64:]

    def content(self) -> bytes:
        """Return the zip. The same model gives the same bytes."""
        image, result = self._test()
        files = {"weights.onnx": self._weights(), "README.md": self._readme().encode()}
        for name, voxels in ("test_input.npy", image), ("test_output.npy", result):
            np.save(stream := BytesIO(), voxels[None] if "z" in self.space else voxels[None, :, 0])
            files[name] = stream.getvalue()
        yaml: Any = YAML(typ="safe", pure=True)
        yaml.default_flow_style, yaml.sort_base_mapping_type_on_output = False, False
        yaml.version = (1, 2)
        yaml.dump(self._description(files, float(result.max())), text := BytesIO())
        with zipfile.ZipFile(stream := BytesIO(), "w") as archive:
            for name, content in ({"rdf.yaml": text.getvalue()} | files).items():
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o644 << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED, 1)
        return stream.getvalue()

    @cached_property
    def reach(self) -> tuple[int, ...]:
        """The z,y,x voxels from a tile's face within which the network's own padding can show."""
        return tuple(fov // 2 * self._geometry.padded for fov in self.trained.network.geometry.fov)

    @cached_property
    def halo(self) -> tuple[int, ...]:
        """The z,y,x voxels that a program is to drop on each side of a tile. Whole strides keep the pooling's grid."""
        if self._has_one_size:
            sides = self._geometry.output_shape(self.smallest)
            return tuple(min(reach, side // 8) for reach, side in zip(self.reach, sides, strict=True))
        axes = zip(self.reach, self._geometry.stride, strict=True)
        return tuple(ceil(min(reach, MOST_HALO[self.space]) / stride) * stride for reach, stride in axes)

    @cached_property
    def smallest(self) -> tuple[int, ...]:
        """The z,y,x size of the smallest tile."""
        if self._has_one_size:
            return tuple(self.trained.patch or ())
        return self._geometry.input_shape([2 * halo + 1 for halo in self.halo])

    def _test(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the c,z,y,x test input and its result."""
        least = [_LEAST_TEST[self.space] if axis in self.space else 1 for axis in "zyx"]
        size = self.smallest if self._has_one_size else self._geometry.legal(list(map(max, self.smallest, least)))
        for blur in (0,) if self.sample else (2, 6):
            image = (self.sample(size) if self.sample else self._blobs(size, blur)).astype(np.float32)
            if min(np.abs(image).max(), np.abs(result := whole_output(self.model, image)).max()) > _FAINTEST:
                return image, result
        raise InputError(
            "A package needs a test image in which the model finds something. Give one with --sample, with an object "
            "at its centre."
        )

    def _blobs(self, size: tuple[int, ...], blur: float) -> np.ndarray:
        """Return smooth noise in which each section has the training images' mean and standard deviation."""
        noise = np.random.default_rng(0).standard_normal((self.model.image_channels, *size))
        blobs = gaussian_filter(noise, (0, blur, blur, blur), mode="wrap")
        scores = (blobs - blobs.mean((2, 3), keepdims=True)) / blobs.std((2, 3), keepdims=True)
        usual = self.trained.intensities or {"mean": [100.0], "std": [30.0]}
        return scores * np.reshape(usual["std"], (-1, 1, 1, 1)) + np.reshape(usual["mean"], (-1, 1, 1, 1))

    def _weights(self) -> bytes:
        """Return the ONNX file. Its metadata has the settings of the trained model, without its details and paths."""
        sides = self.smallest[-len(self.space) :] if self._has_one_size else self.space
        file = to_onnx(self.model.network, ("batch", *sides))
        settings = replace(self.trained, details={}).describe()
        helper.set_model_props(file, {METADATA: to_json(settings).decode()})
        return file.SerializeToString()

    def _description(self, files: dict[str, bytes], highest: float) -> dict[str, Any]:
        """Return the content of `rdf.yaml`. `highest` is the test output's greatest value."""

        def entry(name: str) -> dict[str, str]:
            return {"source": name, "sha256": sha256(files[name]).hexdigest()}

        names = [f"channel{i}" for i in range(self.model.image_channels)]
        inputs: list[dict] = [{"type": "batch"}, {"type": "channel", "channel_names": names}]
        outputs: list[dict] = [{"type": "batch"}, {"type": "channel", "channel_names": self._output_names()}]
        for axis in self.space:
            i = "zyx".index(axis)
            size = (
                self.smallest[i] if self._has_one_size else {"min": self.smallest[i], "step": self._geometry.stride[i]}
            )
            inputs.append({"type": "space", "id": axis, "size": size})
            reference = {"tensor_id": "image", "axis_id": axis, "offset": -self._geometry.shrink[i]}
            halo = {"halo": self.halo[i]} if self.halo[i] else {}
            outputs.append({"type": "space", "id": axis, "size": reference, **halo})
        before, after = self._steps
        description = {
            "type": "model",
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "description": self._summary(),
            "authors": [{"name": self.author or "unknown"}],
            "cite": [{"text": "ZNN, on which znn is modelled", "url": "https://github.com/seung-lab/znn-release"}],
            **({"license": self.license} if self.license else {}),
            "documentation": "README.md",
            "tags": ["znn", f"{len(self.space)}d"],
            "inputs": [
                {"id": "image", "axes": inputs, "test_tensor": entry("test_input.npy"), "preprocessing": before}
            ],
            "outputs": [
                {"id": "prediction", "axes": outputs, "test_tensor": entry("test_output.npy"), "postprocessing": after}
            ],
            "weights": {"onnx": entry("weights.onnx") | {"opset_version": OPSET}},
        }
        if highest < 0.1:  # The default tolerance of 0.001 may be at most a hundredth of it.
            tolerance = {"absolute_tolerance": max(highest, 0) / 200}
            description["config"] = {"bioimageio": {"reproducibility_tolerance": [tolerance]}}
        return description

    def _output_names(self) -> list[str]:
        model, count = self.model, self.model.network.output_channels
        if model.classes and len(model.classes) >= count:
            return [f"class_{value}".replace("-", "m") for value in model.classes[-count:]]
        if model.offsets and len(model.offsets) == count:
            return [f"affinity_{z}_{y}_{x}".replace("-", "m") for z, y, x in model.offsets]
        return [f"channel{i}" for i in range(count)]

    def _summary(self) -> str:
        return f"A {len(self.space)}D convolutional network that predicts {self.model.task or 'images'}, from znn."

    def _readme(self) -> str:
        sides = "×".join(f"{side:g}" for side in (self.model.voxel_size or ())[-len(self.space) :])
        return _README.format(
            name=self.name,
            description=self._summary(),
            inputs=self.model.image_channels,
            space=", ".join(self.space),
            voxels=sides and f" and voxels of {sides} nm",
            outputs=", ".join(self._output_names()),
            test="part of a real image" if self.sample else "smooth noise, as bright as the training images",
        )
