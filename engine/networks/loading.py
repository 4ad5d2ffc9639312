"""Turns what a user gives as NET or MODEL into a `Network` or a `Model`, through the registry in `formats`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack, cast

from ..base.options import Option, checked
from ..base.shared_options import ChosenOutputs, Folds, Integers, PathName, Shaped, integers, numbers
from ..errors import InputError, suggest
from .checked_hdf5 import WANTED
from .formats import MODEL_FILE, NNUNET, ONNX, PACKAGE, PRESET, NetworkFormat, NetworkRequest, network_format
from .formats.unreadable import why_unreadable
from .heads import with_channels, with_function
from .model import Model
from .network import Network
from .presets import PRESETS
from .sliding import densified

ModelSource = PathName | Model
NetworkSource = ModelSource | Network


class Preset(str):
    """A name that is known to mean the preset, whatever the current folder holds."""


DEFAULT = Preset("unet")


def _proportions(given: Any) -> tuple[float, ...]:
    """Parse a voxel size of which only the ratios matter, so that a unit after it can be passed over."""
    with suppress(ValueError):
        sides = numbers(re.sub(r"[^\W\d]+\s*$", "", given) if isinstance(given, str) else given)
        if len(sides) == 3 and all(0 < side < inf for side in sides):
            return sides
    raise ValueError("three numbers above 0, Z,Y,X")


class PresetOptions(TypedDict, total=False):
    """The keywords that shape a preset. The functions in `presets.py` say which preset takes which."""

    widths: Annotated[int | Integers | None, Option(parse=integers)]
    convolutions: int | None
    cubic_from: int | None
    add: bool | None
    stem: str | None


@checked
def load_model(model: ModelSource, folds: Folds = None, outputs: ChosenOutputs = None) -> Model:
    """Open a run folder, its `model.h5`, an nnU-Net folder, a bioimage.io package, an `.onnx` file or a ZNN checkpoint.

    It never gives untrained weights. `folds`, such as "0,1" or "all", chooses among those of an nnU-Net folder.
    `outputs` chooses among those of an `.onnx` file or a package, counted from 0.
    """
    if isinstance(model, Model):
        if folds is not None or outputs is not None:
            choice = "outputs" if folds is None else "folds"
            raise InputError(f"This model is open already. Choose its {choice} where you open it, in load_model.")
        return model
    path = Path(expanduser(model))
    is_preset = not path.exists() and preset_name(str(model))
    kind = PRESET if is_preset else network_format(path)
    if kind is None and (reason := why_unreadable(path)):
        raise InputError(reason)
    kind = kind or MODEL_FILE
    if not kind.is_trained:
        raise InputError(f"{model} has no trained weights. Give the run folder that `znn train` makes from it.")
    if not path.exists() or (kind is MODEL_FILE and path.is_dir()):
        raise InputError(f"There is no model at {path / 'model.h5' if path.is_dir() else path}. {WANTED}")
    if outputs is not None and kind not in (ONNX, PACKAGE):
        raise InputError(
            f"--outputs is for .onnx files and bioimage.io packages, and {model} is neither. Leave it out."
        )
    if folds is None:
        return kind.read(path) if outputs is None else kind.read(path, cast(Sequence[int], outputs))
    if kind is not NNUNET:
        raise InputError(f"--folds is for the results folders of nnU-Net, and {model} is none. Leave it out.")
    return kind.read(path, cast(Sequence[str], folds))


@checked
def load_network(
    net: NetworkSource = DEFAULT,
    channels: Annotated[int | None, Option(least=1)] = None,
    outputs: Annotated[int | None, Option(least=1)] = None,
    function: str | None = None,
    voxel_size: Annotated[str | Sequence[float] | Shaped | None, Option(parse=_proportions)] = None,
    seed: Annotated[int, Option(least=0)] = 0,
    **options: Unpack[PresetOptions],
) -> Network:
    """Make a preset, read a `.toml` or `.znn` network, or take the trained network out of a model.

    channels    The number of input channels. A preset is made to fit, and any other network must have as many.
    outputs     The number of output channels. A network with another number gets a new last convolution, and one that
                subsamples gets dilations instead.
    function    With `outputs`, what the network is to end in: "sigmoid", "softmax", or None for plain values.
    voxel_size  The z,y,x sides of a voxel, which shape `unet`. Only their ratios matter.
    seed        Seeds the weights that are not trained yet.
    options     Those of a preset, such as `widths`.
    """
    if options and not preset_name(net):
        raise InputError(f"Only presets have options such as '{next(iter(options))}'. Leave it out.")
    if isinstance(net, Network):
        network = net
    elif isinstance(net, Model) or (kind := _format_of(net)).is_trained:
        network = load_model(net).network
    else:
        request = NetworkRequest(channels, outputs, cast(Sequence[float] | None, voxel_size), seed, options)
        network = kind.read(Path(expanduser(net)), request)
    if channels not in (None, network.input_channels):
        raise InputError(
            f"The network takes {network.input_channels} input channels, but the image has {channels}. "
            "Select channels with --channels, or change the network's inputs."
        )
    if outputs is None:
        return network
    return with_function(with_channels(densified(network), outputs, seed), function)


def is_trained(net: NetworkSource) -> bool:
    """Tell whether NET is a MODEL, which brings weights and settings, and not just a description of layers.

    A name that is neither is refused, so that callers learn of it before any long work.
    """
    return isinstance(net, Model) if isinstance(net, Network | Model) else _format_of(net).is_trained


def preset_name(net: object, folder: Path = Path(), out: str | PathLike | None = None) -> Preset | None:
    """Return the preset that NET names, if any: `preset:unet` is one, `./unet` is a path, and `unet` may be either.

    It is refused if `folder` holds a trained run of that name, unless that run is `out`, the one being trained.
    """
    if not isinstance(net, str) or (name := net.lower().removeprefix("preset:")) not in PRESETS:
        return None
    run = (folder / net).resolve()
    if not isinstance(net, Preset) and (run / "model.h5").exists() and run != (out and Path(out).resolve()):
        raise InputError(f"'{net}' is both a trained run and a preset. Write either ./{net} or preset:{net}.")
    return Preset(name if ":" in net else net)


def _format_of(net: PathName) -> NetworkFormat:
    """Return the format of NET. A file that none claims is read as a model file, whose reader says what is wrong."""
    if preset_name(net):
        return PRESET
    if not (path := Path(expanduser(net))).exists():
        word = str(net).removeprefix("preset:")
        hint = suggest(word, PRESETS) if word.isidentifier() else "Check the path."
        raise InputError(f"{net} is neither a file nor a preset. {hint}")
    return network_format(path) or MODEL_FILE
