"""From a network that subsamples to one that gives the same value at every voxel."""

from dataclasses import replace
from typing import Any

from ..base.progress import log
from .layers import AveragePool, BlurPool, Conv, ConvTranspose, Crop, Layer, MaxPool, Resize, Unstack
from .layers.base import ONES
from .network import Network


def densified(network: Network) -> Network:
    """Turn strides into dilations, which equals running the network at every offset. The weights stay as they are.

    A network that is dense already, or that pads, averages or upsamples, is returned unchanged.
    """
    kinds = AveragePool | BlurPool | ConvTranspose | Resize | Unstack
    unsuited = any(isinstance(layer, kinds) for layer in network.layers)
    if network.geometry.dense or network.geometry.padded or network.patch_statistics or unsuited:
        return network
    log.info("The network subsamples. Its strides become dilations, so that every voxel gets an output.")
    return Network(
        network.inputs, [_dilated(layer, network) for layer in network.layers], network.outputs, network.arrays
    )


def _dilated(layer: Layer, network: Network) -> Layer:
    if not isinstance(layer, Conv | MaxPool | Crop):
        return layer
    steps = [int(span.step) if span else 1 for span in network.frames[layer.inputs[0]]]
    changes: dict[str, Any]
    if isinstance(layer, Crop):
        changes = {"margins": tuple((a * s, b * s) for (a, b), s in zip(layer.margins, steps, strict=True))}
    else:
        changes = {"stride": ONES, "dilation": tuple(d * s for d, s in zip(layer.dilation, steps, strict=True))}
    return replace(layer, **changes)
