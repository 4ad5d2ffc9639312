"""Each layer and loss alone, forward and backward, beside PyTorch's. Tensors stay in each engine's own layout."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from tempfile import mkdtemp
from time import sleep
from typing import Any

import numpy as np

from ... import ops
from ...base.progress import advance, log
from ...graph.derivatives import vjp
from ...graph.order import ordered
from ...networks import layers as L
from ...networks.layers.activation import FUNCTIONS
from ...networks.model import Model
from ...networks.network import Network
from ...ops import Node
from ...ops.node import Variable
from ...runtime.packed import PackedTensors
from ...runtime.program import Program
from ...runtime.settings import Settings
from ...training.losses import LOSSES
from ..baselines.api import peer_shape, timer
from ..baselines.job import TimingRequest
from ..baselines.timing import best_seconds
from .rows import Figures, Order, Timing

SIZES = {"tiny": (7, 11, 13), "medium": (19, 61, 67), "large": (37, 101, 111)}  # In the second, last and no cache.
LOSS_SIZES = {"tiny": (7, 11, 13), "medium": (37, 117, 131), "large": (93, 211, 223)}  # Losses have few channels.
TURNS, SLOW = 3, 0.1  # Each repeat stands for so many turns, or fewer if their best runs add up to these seconds.
RUNS, PATIENCE = 20, 0.01  # A turn is so many runs, or as many as take these seconds.
REST = 0.02  # Seconds in which PyTorch's threads stop spinning.
CUBE, HALF, SAME = (3, 3, 3), (2, 2, 2), ((1, 1), (1, 1), (1, 1))


@dataclass(frozen=True)
class LayerCase:
    """A network of one layer to time, and the loss that follows it, if any."""

    network: Network
    mode: str = "infer"  # Of the forward pass: "forward" is that of training.
    loss: str | None = None


def _case(kind: type[L.Layer], *widths: int, **settings: Any) -> LayerCase:
    inputs = {f"x{i}": width for i, width in enumerate(widths or [40])}
    return LayerCase(Network(inputs, [kind(name="layer", inputs=tuple(inputs), **settings)]))


def _cases() -> dict[str, LayerCase]:
    return {
        "conv/1x1": _case(L.Conv, channels=56, size=(1, 1, 1)),
        "conv/3x3x3": _case(L.Conv, channels=40, size=CUBE, padding=SAME),
        "conv/flat": _case(L.Conv, channels=56, size=(1, 3, 3)),
        "conv/5x7x7": _case(L.Conv, 12, channels=20, size=(5, 7, 7)),
        "conv/strided": _case(L.Conv, channels=72, size=CUBE, stride=HALF, padding=SAME),
        "conv/dilated": _case(L.Conv, 24, channels=24, size=CUBE, dilation=(2, 3, 3)),
        "conv/transposed": _case(L.ConvTranspose, channels=24, size=(1, 2, 2), stride=(1, 2, 2)),
        "conv/transposed-overlapping": _case(L.ConvTranspose, 24, channels=12, size=CUBE, stride=HALF),
        "conv/grouped": _case(L.Conv, 48, channels=48, size=CUBE, padding=SAME, groups=4),
        "conv/depthwise": _case(L.Conv, 72, channels=72, size=CUBE, padding=SAME, groups=72),
        "conv/first": _case(L.Conv, 1, channels=24, size=CUBE, padding=SAME),
        "conv/last": _case(L.Conv, channels=3, size=(1, 1, 1)),
        "conv/few-channels": _case(L.Conv, 3, channels=5, size=CUBE),
        "max_pool": replace(_case(L.MaxPool, size=HALF), mode="forward"),
        "max_filter": replace(_case(L.MaxPool, size=HALF, stride=(1, 1, 1), dilation=(1, 2, 2)), mode="forward"),
        "average_pool": _case(L.AveragePool, size=HALF),
        "blur_pool": _case(L.BlurPool),
        "resize/nearest": _case(L.Resize, 24, factor=(1, 2, 2)),
        "resize/linear": _case(L.Resize, 12, factor=HALF, mode="linear"),
        "batch_norm": replace(_case(L.BatchNorm), mode="forward"),
        "instance_norm": _case(L.InstanceNorm),
        "group_norm": _case(L.GroupNorm, groups=5),
        "layer_norm": _case(L.LayerNorm),
        "lrn": _case(L.LocalResponseNorm),
        **{name: _case(L.Activation, function=name) for name in FUNCTIONS if name not in ("linear", "sqrt", "log")},
        "softmax/few-channels": _case(L.Activation, 3, function="softmax"),
        "prelu": _case(L.PRelu),
        "dropout": replace(_case(L.Dropout), mode="forward"),
        "concat": _case(L.Concat, 40, 24),
        "add": _case(L.Add, 40, 40),
        "pad": _case(L.Pad, padding=SAME),
        "pad/reflect": _case(L.Pad, padding=SAME, mode="reflect"),
        "crop": _case(L.Crop, margins=SAME),
        "unstack": _case(L.Unstack, 48, factor=(1, 2, 2)),
        "pixel_shuffle": _case(L.PixelShuffle, 48, factor=(1, 2, 2)),
        "gru": _case(L.Gru, 12, channels=20),
        **{f"loss/{name}": replace(_case(L.Activation, 3, function="linear"), loss=name) for name in LOSSES},
    }


def time_layers(order: Order) -> list[Timing]:
    """Time each layer and loss at three sizes, forward and backward."""
    rows = {
        name: (case, shape, mode)
        for kind, case in _cases().items()
        for size, shape in (LOSS_SIZES if case.loss else SIZES).items()
        for way, mode in (("forward", case.mode), ("backward", "backward"))
        if order.wants(name := f"layers/{kind}/{size}/{way}")
    }
    timings, peered = [], bool(rows and find_spec("torch"))
    with timer() if peered else nullcontext(lambda job: None) as time_peer:
        for done, (name, row) in enumerate(rows.items()):
            advance("Timing layers", done, len(rows), name)
            timings.append(Timing(name, *_time(*row, order, time_peer)))
    if rows and not peered:
        log.info("To see PyTorch's times beside the layers, run in znn's folder: pip install '.[peers]'")
    advance("Timing layers", len(rows), len(rows))
    return timings


def _time(
    case: LayerCase, shape: tuple[int, ...], mode: str, order: Order, time_peer: Callable[[TimingRequest], float | None]
) -> Figures:
    """Time znn and PyTorch in short turns, since a shared machine's speed changes from second to second."""
    place, cores = mkdtemp(dir=order.folder), order.settings.cores
    job = TimingRequest(
        "torch", place, peer_shape(case.network, shape), mode, cores, RUNS, loss=case.loss, patience=PATIENCE
    )
    Model(case.network).save(job.model_path)
    run, ours, theirs = _pass(case, shape, mode, order.settings), list[float](), list[float]()
    for _ in range(TURNS * order.repeats):
        sleep(REST)
        ours.append(best_seconds(run, RUNS, PATIENCE))
        theirs += filter(None, map(time_peer, (job, replace(job, channels_last=True))))
        if sum(ours) + sum(theirs) > SLOW * order.repeats:
            break
    return (min(ours), "PyTorch", min(theirs)) if theirs else (min(ours), None, None)


def _pass(case: LayerCase, shape: tuple[int, ...], mode: str, settings: Settings) -> Callable[[], object]:
    """Return a function that runs one pass. The backward pass reads what a forward pass has kept."""
    inputs = {name: ops.variable(name, (1, width, *shape)) for name, width in case.network.inputs.items()}
    built = case.network.build(inputs, training=mode != "infer")
    y = built.output
    if case.loss:
        y = LOSSES[case.loss](y, ops.variable("target", y.shape), ops.variable("weight", y.shape))
    outputs = {"y": y, **{f"next {name}": node for name, node in built.updates.items()}}
    if mode == "infer":
        return _runner(outputs, {}, settings)[0]
    leaves = [*inputs.values(), *(built.arrays[name] for name in case.network.weights)]
    gradients = vjp({y: ops.variable("dy", y.shape)}, leaves)
    forward, twins, kept = set(ordered([y])), dict[Node, Node](), dict[str, Node]()
    known = [x for x in ordered(gradients) if forward.issuperset(x.inputs)]
    forward.update([x for x in known if any(x.op.is_sibling_of(x, host) for host in forward)])  # As the planner has it.
    for node in (node for node in ordered(gradients) if node not in forward):
        for x in node.inputs:
            if x in forward and x.inputs and x not in twins:
                kept[name := f"kept {len(kept)}"] = x
                twins[x] = ops.variable("y" if x is y else name, x.shape)
        twins[node] = replace(node, inputs=tuple(twins.get(x, x) for x in node.inputs))
    run, tensors = _runner(outputs | {name: x for name, x in kept.items() if x is not y}, {}, settings)
    if mode == "forward":
        return run
    run()
    return _runner({f"gradient {i}": twins[node] for i, node in enumerate(gradients)}, tensors, settings)[0]


def _runner(
    outputs: Mapping[str, Node], known: Mapping[str, np.ndarray], settings: Settings
) -> tuple[Callable[[], object], PackedTensors]:
    """Return a function that runs in place, and its tensors. Variables that are not `known` are random."""
    variables = {x.op.name: x for x in ordered(outputs.values()) if isinstance(x.op, Variable)}
    store = PackedTensors({name: x.shape for name, x in {**variables, **outputs}.items()}, settings.vectors)
    rng = np.random.default_rng(0)
    for name, x in variables.items():
        store[name][...] = known[name] if name in known else rng.standard_normal(x.shape, np.float32)
    program = Program(outputs, settings, store, {name: store[name] for name in outputs})
    return lambda: program.run({}), store
