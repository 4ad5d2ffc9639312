"""nnU-Net's `PlainConvUNet` and `ResidualEncoderUNet` as layers, which have the names of PyTorch's modules."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import InputError
from ...layers import Activation, Add, AveragePool, BatchNorm, Concat, Conv, ConvTranspose, InstanceNorm, Layer
from ...layers.base import ONES, Triple
from ...network import Network
from ..pth import StoredTensor
from .plans import Configuration, NetworkArguments, NormArguments, parsed, unsupported

_IS_RESIDUAL = {"PlainConvUNet": False, "ResidualEncoderUNet": True}
_FUNCTIONS = {"LeakyReLU": "leaky_relu", "ReLU": "relu", "ELU": "elu"}
_TORCH_KEYS = {"scale": "weight", "shift": "bias", "mean": "running_mean", "variance": "running_var"}


class UNet:
    """The network that a configuration describes. `network` has its layers, and `trained` gives them weights."""

    def __init__(self, configuration: Configuration, channels: int, outputs: int, batch_norm: bool, path: Path):
        """With `batch_norm`, that replaces the plans' normalisation. `path` is that of the plans, for messages."""
        architecture = configuration.architecture
        if architecture.network_class_name not in _IS_RESIDUAL:
            raise unsupported(path, "network", architecture.network_class_name)
        self._path, self._axes = path, len(configuration.patch_size)
        self._arguments = arguments = parsed(NetworkArguments, architecture.arch_kwargs, path)
        if batch_norm:
            arguments.norm_op, arguments.norm_op_kwargs = f"BatchNorm{self._axes}d", None
        self._norm = arguments.norm_op_kwargs or NormArguments()
        self._has_batch_norm = arguments.norm_op == f"BatchNorm{self._axes}d"
        self._check_operations()
        self._widths = self._by_stage("features_per_stage")
        self._kernels = [self._zyx(size) for size in self._by_stage("kernel_sizes")]
        self._strides = [self._zyx(stride) for stride in self._by_stage("strides")]
        self.patch = self._zyx(configuration.patch_size)
        if self._strides[0] != ONES or any(self.patch % np.prod(self._strides, axis=0)):
            raise InputError(f"{path} is damaged: its 'strides' do not suit its 'patch_size'. Copy it again.")
        self._layers: list[Layer] = []
        self._decoder(self._encoder(_IS_RESIDUAL[architecture.network_class_name]), outputs)
        self.network = Network({"image": channels}, self._layers)

    def trained(self, checkpoint: Mapping[str, Any], path: Path) -> Network:
        """Return the network with the weights of the checkpoint that was read from `path`."""
        if not isinstance(weights := checkpoint.get("network_weights"), dict):
            raise InputError(f"{path} has no 'network_weights'. Give a checkpoint that nnU-Net wrote.")
        shapes = {name: parameter.shape for name, parameter in self.network.parameters.items()}
        if 2 * sum(map(np.prod, shapes.values())) > 1.5 * path.stat().st_size:  # Even as float16, and compressed.
            raise InputError(f"{path} is too small for the network in {self._path}. Copy the folder again.")
        # Wrapped for several GPUs or by torch.compile, a module's keys gain a prefix.
        tensors = {key.removeprefix("module.").removeprefix("_orig_mod."): each for key, each in weights.items()}
        keys = {name: self._torch_key(name) for name in shapes}
        for key in tensors.keys() - keys.values():
            is_alias = key.startswith("decoder.encoder.") or ".all_modules." in key
            if not (is_alias or key.startswith("decoder.seg_layers.") or key.endswith(".num_batches_tracked")):
                raise unsupported(path, "weight", key)
        arrays = {name: self._array(name, shape, tensors.get(keys[name]), path) for name, shape in shapes.items()}
        return Network(self.network.inputs, self.network.layers, arrays=arrays)

    def _check_operations(self) -> None:
        arguments = self._arguments
        known: dict[str, list[str | None]] = {
            "conv_op": [f"Conv{self._axes}d"],
            "norm_op": [None, f"InstanceNorm{self._axes}d", f"BatchNorm{self._axes}d"],
            "nonlin": [None, *_FUNCTIONS],
        }
        for key, names in known.items():
            if getattr(arguments, key) not in names:
                raise unsupported(self._path, key, getattr(arguments, key))
        if self._norm.track_running_stats not in (None, self._has_batch_norm):
            raise unsupported(self._path, "setting", "track_running_stats")

    def _by_stage(self, key: str, fewer: int = 0) -> list[Any]:
        """Return a setting as a list with an entry for each stage, or for so many `fewer`."""
        given, count = getattr(self._arguments, key), self._arguments.n_stages - fewer
        if isinstance(given, list) and len(given) != count:
            raise InputError(f"{self._path} is damaged: a list has {len(given)} entries for {count} stages.")
        return given if isinstance(given, list) else [given] * count

    def _zyx(self, sides: int | list[int]) -> Triple:
        """Return sizes along z, y and x. A 2D network is one section deep."""
        sides = [sides] * self._axes if isinstance(sides, int) else sides
        if len(sides) != self._axes:
            raise InputError(f"{self._path} is damaged: {sides} does not have the {self._axes} axes of the patch.")
        z, y, x = [1, *sides][-3:]
        return z, y, x

    def _encoder(self, is_residual: bool) -> list[str]:
        """Add the encoder, and return the last layer of each stage."""
        x, skips, width = "image", [], self._arguments.stem_channels or self._widths[0]
        if is_residual:
            x = self._unit("encoder.stem.convs.0", x, width, self._kernels[0])
        for stage, depth in enumerate(self._by_stage("depths")):
            for i in range(depth):
                shape = self._widths[stage], self._kernels[stage], ONES if i else self._strides[stage]
                if is_residual:
                    x = self._block(f"encoder.stages.{stage}.blocks.{i}", x, width, *shape)
                else:
                    x = self._unit(f"encoder.stages.{stage}.0.convs.{i}", x, *shape)
                width = self._widths[stage]
            skips.append(x)
        return skips

    def _decoder(self, skips: list[str], outputs: int) -> None:
        """Add the decoder, with only the last of its heads. The others serve deep supervision in training."""
        x, bias = skips.pop(), self._arguments.conv_bias
        for stage, depth in enumerate(self._by_stage("n_conv_per_stage_decoder", fewer=1)):
            level = len(skips) - 1
            width, stride = self._widths[level], self._strides[level + 1]
            name = f"decoder.transpconvs.{stage}"
            x = self._add(ConvTranspose, name, x, channels=width, size=stride, stride=stride, bias=bias)
            x = self._add(Concat, f"decoder.stages.{stage}.input", x, skips.pop())
            for i in range(depth):
                x = self._unit(f"decoder.stages.{stage}.convs.{i}", x, width, self._kernels[level])
        self._add(Conv, f"decoder.seg_layers.{stage}", x, channels=outputs, size=ONES)

    def _block(self, name: str, x: str, channels: int, width: int, size: Triple, stride: Triple) -> str:
        """Add a residual block (ResNet-D) that turns so many `channels` into `width`."""
        y = self._unit(f"{name}.conv1", x, width, size, stride)
        y = self._normalized(f"{name}.conv2", self._conv(f"{name}.conv2", y, width, size, ONES))
        if stride != ONES:
            x = self._add(AveragePool, f"{name}.skip.0", x, size=stride)
        if channels != width:
            skip = f"{name}.skip.{int(stride != ONES)}"
            x = self._normalized(skip, self._add(Conv, f"{skip}.conv", x, channels=width, size=ONES, bias=False))
        return self._activated(name, self._add(Add, f"{name}.sum", y, x))

    def _unit(self, name: str, x: str, width: int, size: Triple, stride: Triple = ONES) -> str:
        """Add a convolution, with its normalisation and its activation."""
        x = self._conv(name, x, width, size, stride)
        if self._arguments.nonlin_first:
            return self._normalized(name, self._activated(name, x))
        return self._activated(name, self._normalized(name, x))

    def _conv(self, name: str, x: str, width: int, size: Triple, stride: Triple) -> str:
        padding, bias = tuple(((side - 1) // 2,) * 2 for side in size), self._arguments.conv_bias
        return self._add(Conv, f"{name}.conv", x, channels=width, size=size, stride=stride, padding=padding, bias=bias)

    def _normalized(self, name: str, x: str) -> str:
        kind = BatchNorm if self._has_batch_norm else InstanceNorm
        return self._add(kind, f"{name}.norm", x, eps=self._norm.eps) if self._arguments.norm_op else x

    def _activated(self, name: str, x: str) -> str:
        if not (function := self._arguments.nonlin):
            return x
        args = tuple(value for key, value in (self._arguments.nonlin_kwargs or {}).items() if key != "inplace")
        return self._add(Activation, f"{name}.nonlin", x, function=_FUNCTIONS[function], args=args)

    def _add(self, kind: type[Layer], name: str, *inputs: str, **settings: Any) -> str:
        self._layers.append(kind(name=name, inputs=inputs, **settings))
        return name

    @staticmethod
    def _torch_key(name: str) -> str:
        layer, _, key = name.rpartition(".")
        return f"{layer}.{_TORCH_KEYS.get(key, key)}"

    def _array(self, name: str, shape: tuple[int, ...], tensor: Any, path: Path) -> np.ndarray:
        """Return a tensor in the layout of the network's array `name`, whose shape is given."""
        layer, _, key = name.rpartition(".")
        is_affine = self._has_batch_norm if self._norm.affine is None else self._norm.affine
        if key in ("scale", "shift") and not is_affine and tensor is None:
            return np.full(shape, key == "scale", np.float32)
        # PyTorch has a convolution's output channels first, and a transposed one's second, as znn has both.
        is_swapped = key == "weight" and isinstance(self.network.layer(layer), Conv)
        stored = (shape[1], shape[0], *shape[2:]) if is_swapped else shape
        expected = (*stored[:2], *stored[-self._axes :]) if key == "weight" else shape[1:2]
        if not isinstance(tensor, StoredTensor) or tensor.shape != expected:
            raise InputError(
                f"{path} has no {self._torch_key(name)} of shape {expected}, so it was not trained by {self._path}. "
                "Copy the folder again."
            )
        array = tensor.read().reshape(stored)
        return np.array(array.swapaxes(0, 1) if is_swapped else array, np.float32, order="C")
