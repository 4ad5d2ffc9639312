"""Changes to the end of a network, so that it suits a task."""

from dataclasses import replace

from ..errors import InputError
from ..progress import log
from .layers import Activation, Bias, Concat, Conv
from .network import Network


def with_function(network: Network, function: str | None) -> Network:
    """A copy that ends in "sigmoid", "softmax" or plain logits, in place of the function that it has."""
    if function == network.function:
        return network
    layers = [layer for layer in network.layers if not (network.function and layer.name in network.outputs)]
    outputs = network.logits
    end = network.layer(outputs[0])
    if function == "sigmoid" and len(outputs) == 1 and isinstance(end, Activation) and end.function == "relu":
        log.info("The network ends in a ReLU, after which a sigmoid could not fall below 0.5. The ReLU is left out.")
        layers.remove(end)
        outputs = end.inputs
    if function:
        name = f"{outputs[0]}.{function}"
        if len(outputs) > 1:
            layers.append(Concat(name=f"{name}.all", inputs=outputs))
            outputs = (layers[-1].name,)
        layers.append(Activation(name=name, inputs=outputs, function=function))
        outputs = (name,)
    return Network(network.inputs, layers, outputs, network.arrays)


def with_channels(network: Network, channels: int, seed: int = 0) -> Network:
    """A copy whose last convolution gives `channels` channels, from new random weights. The rest keep theirs."""
    if channels == network.output_channels:
        return network
    head = network.layer(network.outputs[0])
    while isinstance(head, Activation | Bias) and head.inputs[0] not in network.inputs:
        head = network.layer(head.inputs[0])
    if len(network.outputs) > 1 or not isinstance(head, Conv):
        raise InputError(
            f"The network has {network.output_channels} output channels, but the task needs {channels}. "
            "Change its last layers, or choose another task."
        )
    log.info("The task needs %d output channels, not %d, so '%s' is made anew.", channels, head.channels, head.name)
    layers = [replace(head, channels=channels) if layer is head else layer for layer in network.layers]
    fresh = Network(network.inputs, layers, network.outputs, seed=seed)
    kept = {name: array for name, array in network.arrays.items() if array.shape == fresh.parameters[name].shape}
    return fresh.with_arrays(kept)
