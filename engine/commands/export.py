"""Writing a model for other programs: as an ONNX file, or as a bioimage.io package."""

from functools import partial
from os.path import exists, expanduser
from pathlib import Path
from typing import Unpack

import numpy as np

from ...datasets.box import Box, sizes_text
from ...datasets.intensity import check_finite
from ...datasets.volume import Volume, open_volume
from ..base.files import write_atomically
from ..base.options import checked
from ..base.progress import log
from ..base.shared_options import PathName
from ..errors import InputError
from ..networks.formats.bioimageio.writer import PackageWriter
from ..networks.formats.onnx.exporter import onnx_content
from ..networks.loading import ModelSource, load_model
from ..networks.model import Model
from .export_options import PackageOptions


@checked
def export(model: ModelSource, out: PathName, overwrite: bool = False, **options: Unpack[PackageOptions]) -> Path:
    """Write `model` to `out`, an `.onnx` file or a bioimage.io package in a `.zip`.

    The ONNX file takes and gives float32 tensors of batch, channels, z, y, x, and expects normalised intensities. Its
    metadata has the rule as `normalize`, the task as `task`, and all the model's settings as JSON under `znn`.
    A package normalises by its own steps. Repeating an export succeeds without `overwrite`.
    """
    out = Path(expanduser(out))
    if (suffix := out.suffix.lower()) not in (".onnx", ".zip"):
        raise InputError(f"The output {out} must end in .onnx, or in .zip for a bioimage.io package.")
    if suffix == ".onnx" and (given := [key for key, value in options.items() if value is not None]):
        raise InputError(
            f"--{given[0]} is for a bioimage.io package. Leave it out, or give an output that ends in .zip."
        )
    if not isinstance(model, Model) and out.exists() and exists(source := expanduser(model)) and out.samefile(source):
        raise InputError(f"{out} is the model itself. Choose another name for the output.")
    model = load_model(model)
    content, advice = _as_onnx(model) if suffix == ".onnx" else _as_package(model, out.stem, options)
    if out.exists() and not overwrite and out.read_bytes() != content:
        raise InputError(f"{out} exists. Choose another name, or pass --overwrite.")
    write_atomically(out, content)
    log.info("Wrote %s. %s", out, advice)
    return out


def _as_onnx(model: Model) -> tuple[bytes, str]:
    """Return the file, and what its user must know."""
    if model.before or model.after:
        return onnx_content(model), "It holds the network alone, without the steps that `znn info` shows."
    rule = f"by the rule '{model.normalize}'" if model.normalize else "as in training (the model does not say how)"
    return onnx_content(model), f"Normalise its input {rule}."


def _as_package(model: Model, name: str, options: PackageOptions) -> tuple[bytes, str]:
    """Return the zip, and what its user must know."""
    sampler = None
    if (sample := options.get("sample")) is not None:
        volume = open_volume(sample, expected_channels=model.image_channels)
        if volume.shape[0] != model.image_channels:
            raise InputError(
                f"The model takes {model.image_channels} channel(s), but {volume.name} has {volume.shape[0]}."
            )
        sampler = partial(_centre, volume)
    writer = PackageWriter(model, name, options.get("author"), options.get("license"), sampler)
    rank = len(writer.space)
    advice = [f"It is a {rank}D model for tiles of at least {sizes_text(writer.smallest[-rank:])}."]
    if model.normalize in ("structure", "content"):
        advice.append("It standardises each image as a whole, so crop away empty borders before other programs run it.")
    if not writer.license:
        advice.append("It has no --license, which older programs insist on.")
    return writer.content(), " ".join(advice)


def _centre(volume: Volume, size: tuple[int, ...]) -> np.ndarray:
    """Return the c,z,y,x voxels of a box of this z,y,x size at a volume's centre."""
    box = Box.of(size, np.subtract(volume.box.shape, size) // 2)
    return check_finite(volume.read(box), volume.name, box)
