"""Small seeded networks that between them use every type of layer, with every option."""

from functools import cache
from math import prod

import numpy as np
from znn.engine.errors import InputError
from znn.engine.networks import layers as L
from znn.engine.networks.layers.activation import FUNCTIONS
from znn.engine.networks.network import Network
from znn.engine.ops.window import COORDINATES, ROUNDING


class Grower:
    """Adds random layers to a chain. Each method in KINDS adds one layer, or a few that belong together."""

    SHAPING = ("conv", "conv_transpose", "max_pool", "average_pool", "resize", "unstack", "crop", "pad", "skip")
    VOXELWISE = ("activation", "simple", "lrn", "channels", "constant")
    KINDS = (*SHAPING, *VOXELWISE, "statistics", "gru", "recurrent", "blur_pool", "layer_norm")

    def __init__(self, seed, widths=(2, 4)):
        self.rng, self.widths, self.layers = np.random.default_rng(seed), widths, []
        self.inputs = {"0": self.pick(*widths)}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def triple(self, *choices):
        return tuple(self.pick(*choices) for _ in "zyx")

    def padding(self):
        return tuple((self.pick(0, 0, 1, 2), self.pick(0, 0, 1, 3)) for _ in "zyx")

    @property
    def last(self):
        return str(len(self.layers))

    @property
    def width(self):
        return L.base.widths(self.layers, self.inputs)[self.last]

    def add(self, kind, inputs=None, **settings):
        inputs = (self.last,) if inputs is None else inputs
        self.layers.append(kind(name=str(len(self.layers) + 1), inputs=inputs, **settings))
        return self.last

    def grow(self, kind):
        """Draw again until the settings are accepted and the network stays small. Give up after a while."""
        count = len(self.layers)
        for _ in range(30):
            try:
                getattr(self, kind)()
                geometry = Network(self.inputs, self.layers).geometry
                if max(geometry.smallest) <= 20 and max(geometry.stride) <= 8 and prod(geometry.scale) >= 1 / 36:
                    return
            except InputError:
                pass
            del self.layers[count:]

    def network(self):
        """With random values in every array, so that none can go unread."""
        plain = Network(self.inputs, self.layers)
        arrays = {
            name: array * self.rng.uniform(0.5, 1.5, array.shape)
            + (0 if name.endswith((".weight", ".variance")) else self.rng.normal(0, 0.2, array.shape))
            for name, array in plain.arrays.items()
        }
        return plain.with_arrays({name: array.astype(np.float32) for name, array in arrays.items()})

    def _filter(self):
        return {
            "channels": self.pick(*self.widths),
            "size": self.triple(1, 2, 3, 4),
            "stride": self.triple(1, 1, 1, 2, 3),
            "dilation": self.triple(1, 1, 2, 3),
            "padding": self.padding(),
            "groups": self.pick(1, 1, 2, self.width),
            "bias": self.pick(True, False),
        }

    def conv(self):
        settings = self._filter()
        self.add(L.Conv, repeat=tuple(self.pick(1, 1, 1, size) for size in settings["size"]), **settings)

    def conv_transpose(self):
        self.add(L.ConvTranspose, output_padding=self.triple(0, 0, 1, 2), **self._filter())

    def _pool(self):
        size = self.triple(1, 2, 3, 4)
        padding = tuple((self.pick(*range(n)), self.pick(*range(n))) for n in size)
        stride = self.pick(None, self.triple(1, 2, 3))
        return {"size": size, "stride": stride, "padding": padding, "ceil": self.pick(True, False)}

    def max_pool(self):
        self.add(L.MaxPool, dilation=self.triple(1, 1, 2), **self._pool())

    def average_pool(self):
        wide = self.pick({}, {"padding": self.padding()})
        self.add(L.AveragePool, count_padding=self.pick(True, False), **self._pool() | wide)

    def _interpolation(self):
        mode = self.pick("nearest", "linear")
        return {"mode": mode, "coordinates": self.pick(*COORDINATES), "rounding": self.pick(*ROUNDING)}

    def resize(self):
        self.add(L.Resize, factor=self.triple(1, 1, 2, 3, 0.5, 1.5), **self._interpolation())

    def unstack(self):
        factor = self.triple(1, 1, 2)
        self.add(L.Conv, channels=prod(factor) * self.widths[0], size=(1, 1, 1))
        self.add(self.pick(L.Unstack, L.PixelShuffle), factor=factor)

    def blur_pool(self):
        self.add(L.BlurPool, size=self.triple(1, 2, 3), stride=self.triple(1, 1, 2))

    def layer_norm(self):
        self.add(L.LayerNorm, eps=0.1)

    def crop(self):
        self.add(L.Crop, margins=self.padding())

    def pad(self):
        self.add(L.Pad, padding=self.padding(), mode=self.pick("zeros", "reflect", "edge"))

    def skip(self):
        """A branch that is brought back to the size of its source, or the source to the branch's size."""
        source = self.last
        getattr(self, self.pick("conv", "max_pool", "average_pool"))()
        if self.pick(True, False):
            self.join(source, self.add(L.Resize, (self.last, source), **self._interpolation()))
        else:
            self.join(self.last, self.add(L.Crop, (source, self.last)))

    def join(self, first, second):
        kind = self.pick(L.Add, L.Subtract, L.Multiply, L.Divide, L.Maxout, L.Concat)
        if kind is L.Divide:
            second = self.add(L.Activation, (second,), function="clip", args=(0.5, 2))
        self.add(kind, (first, second))

    def activation(self):
        function = self.pick(*FUNCTIONS)
        if function in ("sqrt", "power", "exp", "log"):
            self.add(L.Activation, function="clip", args=(0.1, 3))
        args = (self.pick(-0.5, 0, 0.3), 1.5)[: self.pick(0, 1, 2)]
        self.add(L.Activation, function=function, args=args[: len(FUNCTIONS[function][1])])

    def simple(self):
        kind, settings = self.pick(
            (L.PRelu, {"shared": self.pick(True, False)}), (L.Bias, {}), (L.Dropout, {}), (L.BatchNorm, {"eps": 0.1})
        )
        self.add(kind, **settings)

    def lrn(self):
        self.add(L.LocalResponseNorm, depth=self.pick(0, 1, 9), bias=2, alpha=0.3, beta=self.pick(0, 0.75, 1, 2))

    def channels(self):
        source = self.last
        kind, settings = self.pick((L.Slice, {"start": 1, "stop": 2}), (L.Sum, {"axes": "c"}), (L.Mean, {"axes": "c"}))
        self.join(source, self.add(self.pick(kind, L.L2Norm) if kind is L.Sum else kind, **settings))

    def constant(self):
        source, channels = self.last, self.pick(1, self.width)
        self.join(source, self.add(L.Constant, (), channels=channels, value=0.7, learned=self.pick(True, False)))

    def statistics(self):
        source, kind = self.last, self.pick(L.InstanceNorm, L.GroupNorm, L.Sum, L.Mean)
        if kind in (L.Sum, L.Mean):
            self.join(source, self.add(kind, axes=self.pick("z", "yx", "zyx", "nx", "czyx")))
        else:
            self.add(kind, eps=0.01, **({"groups": self.pick(1, 2)} if kind is L.GroupNorm else {}))

    def gru(self):
        self.add(L.Gru, channels=self.widths[0], size=(1, self.pick(1, 3), self.pick(2, 3)))

    def recurrent(self):
        step = (
            L.Concat(name="both", inputs=("input", "state")),
            L.Conv(name="mixed", inputs=("both",), channels=2, size=(1, 1, 2), padding=((0, 0), (0, 0), (0, 1))),
            L.Activation(name="next", inputs=("mixed",), function="tanh"),
        )
        self.add(L.Recurrent, channels=2, step=step, output=self.pick(None, "mixed", "both"))


@cache
def random_network(seed, widths=(2, 4), most=3):
    """The seed also says which kind of layer is sure to be there."""
    grower = Grower(seed, widths)
    kinds = [Grower.KINDS[seed % len(Grower.KINDS)], *grower.rng.choice(Grower.KINDS, grower.rng.integers(1, most))]
    for kind in grower.rng.permutation(kinds):
        grower.grow(kind)
    return grower.network()


def random_recurrent_network(seed):
    """Layers that do anything along z, then a recurrent layer, and one more layer if that is accepted."""
    for attempt in range(1000):
        grower = Grower([seed, attempt], (2,))
        for kind in Grower.SHAPING[seed % len(Grower.SHAPING)], grower.pick(*Grower.SHAPING), "recurrent":
            grower.grow(kind)
        grower.grow(grower.pick(*Grower.SHAPING, "channels"))
        if (network := grower.network()).recurrent and network.geometry.dense:
            return network
    raise AssertionError("No recurrent network was accepted.")
