"""Restoration in a package: layers round the network that give its result the brightness of its input.

No step of a package can do that, as `scale_mean_variance` would give the result the noisy input's own deviation.
The arithmetic is that of `datasets.intensity.brightness.output_units`.
"""

from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from ... import layers as L
from ...model import Model
from ...network import Network
from ..onnx import METADATA

_PREFIX = "znn.brightness."  # Of those layers' names, and so of their nodes' in the ONNX file.


def with_brightness(model: Model) -> Network:
    """Return a network of restoration that standardises its own input, and gives its result that input's brightness."""
    network, trained, layers = model.network, model.intensities, list[L.Layer]()
    assert trained
    (image,), (output,) = network.inputs, network.outputs

    def add(kind: Any, *inputs: str, **settings: Any) -> str:
        layers.append(kind(name=f"{_PREFIX}{len(layers)}", inputs=inputs, **settings))
        return layers[-1].name

    def linear(name: str, channel: int, gain: float, offset: float) -> str:
        chosen = add(L.Slice, name, start=channel, stop=channel + 1)
        return add(L.Activation, chosen, function="linear", args=(gain, offset))

    mean = add(L.Mean, image, axes="zyx")
    centred = add(L.Subtract, image, mean)
    variance = add(L.Mean, add(L.Multiply, centred, centred), axes="zyx")
    floor = (1e-6 * min(trained["std"])) ** 2  # So that a blank tile is not divided by 0.
    std = add(L.Activation, add(L.Activation, variance, function="linear", args=(1.0, floor)), function="sqrt")
    scores = add(L.Divide, centred, std)
    layers += [replace(x, inputs=tuple(scores if name == image else name for name in x.inputs)) for x in network.layers]
    ends = []
    lines = zip(map(int, trained["source"]), trained["slope"], trained["intercept"], strict=True)
    for channel, (source, slope, intercept) in enumerate(lines):
        level, unit = slope * trained["mean"][source] + intercept, trained["std"][source]
        contrast = add(L.Multiply, linear(output, channel, 1 / unit, -level / unit), linear(std, source, 1.0, 0.0))
        ends.append(add(L.Add, contrast, linear(mean, source, slope, intercept)))
    if len(ends) > 1:
        add(L.Concat, *ends)
    return Network(network.inputs, layers, arrays=network.arrays)


def remove_brightness(file: onnx.ModelProto) -> bool:
    """Take those layers out of a file whose metadata can stand in for them, and tell whether it had any."""
    graph = file.graph
    added = [node for node in graph.node if node.name.startswith(_PREFIX)]
    own = [node for node in graph.node if node.name and not node.name.startswith(_PREFIX)]

    def passed(source: list[onnx.NodeProto], target: list[onnx.NodeProto]) -> list[str]:
        return list({name for x in source for name in x.output} & {name for x in target for name in x.input})

    scores, outputs = passed(added, own), passed(own, added)
    if {*map(len, (scores, outputs, graph.input, graph.output))} != {1}:
        return False
    if not any(entry.key == METADATA and '"slope"' in entry.value for entry in file.metadata_props):
        return False
    first = helper.make_node("Identity", [graph.input[0].name], scores)
    last = helper.make_node("Identity", outputs, [graph.output[0].name])
    graph.CopyFrom(helper.make_graph([first, *own, last], graph.name, graph.input, graph.output, graph.initializer))
    return True
