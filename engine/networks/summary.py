"""A network or model described as plain data, for `znn info`."""

from collections.abc import Sequence
from dataclasses import fields
from math import prod
from typing import Any

from .layers import ConvTranspose, Layer
from .layers.base import parameters
from .loading import NetworkSource, is_trained, load_model, load_network
from .model import Model
from .network import Network


def summarize(net: NetworkSource, voxel_size: str | Sequence[float] | None = None) -> dict[str, Any]:
    """Return the layers, field of view, parameters and cost of NET or MODEL. A model adds its settings under `model`.

    `multiply_adds` counts those of direct convolution for one input voxel, in a volume large enough that its border
    does not matter. Triples are z, y, x. In a recurrent network the field of view is that of one step.
    """
    model = load_model(net) if not isinstance(net, Network) and is_trained(net) else None
    network = model.network if model else load_network(net, voxel_size=voxel_size)
    geometry, rows = network.geometry, [_row(layer, network) for layer in network.layers]
    summary = {
        "inputs": network.inputs,
        "outputs": {name: network.widths[name] for name in network.outputs},
        "field_of_view": list(geometry.fov),
        "stride": list(geometry.stride),
        "smallest_input": list(geometry.smallest),
        "padded": geometry.padded,
        "recurrent": bool(network.recurrent),
        "patch_statistics": network.patch_statistics,
        "parameters": sum(row["parameters"] for row in rows),
        "multiply_adds": sum(row["multiply_adds"] for row in rows),
        "layers": rows,
    }
    return summary | {"model": _settings(model)} if model else summary


def _settings(model: Model) -> dict[str, Any]:
    """Return a model's settings, with the number of its folds and the settings of a cascade's previous stage."""
    return model.describe() | {"folds": 1 + len(model.folds), "previous": model.previous and _settings(model.previous)}


def _row(layer: Layer, network: Network) -> dict[str, Any]:
    owned = parameters([layer], network.widths).values()
    # A convolution uses each weight once for an output voxel, and a transposed one for an input voxel.
    frame = network.frames[layer.inputs[0] if isinstance(layer, ConvTranspose) else layer.name]
    density = prod(1 / span.step if span else 0 for span in frame)
    defaults = {field.name: field.default for field in fields(layer)}
    hidden = ("type", "name", "inputs", "channels", "step", "init", "init_args")
    return {
        "name": layer.name,
        "type": layer.type,
        "inputs": list(layer.inputs),
        "channels": network.widths[layer.name],
        "settings": {k: v for k, v in layer.describe().items() if k not in hidden and v != defaults[k]},
        "parameters": sum(prod(p.shape) for p in owned if p.learned),
        "multiply_adds": round(density * sum(prod(p.shape) for p in owned if p.fan_in)),
    }
