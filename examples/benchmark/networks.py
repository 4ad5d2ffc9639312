"""The networks of docs/performance.md, with seeded random weights. Needs PyTorch.

    python networks.py FOLDER

writes NAME_infer.onnx for each, and NAME_train.onnx for most, at the input sizes that are timed.
"""

import itertools
import sys
from pathlib import Path

import torch
from torch import nn

CONV, NORM, POOL = (
    {2: getattr(nn, f"{kind}2d"), 3: getattr(nn, f"{kind}3d")} for kind in ("Conv", "BatchNorm", "MaxPool")
)


class UNet(nn.Module):
    """`block(i, o, level)` convolves; `down(level)` and `up(i, o)` change scale; skips are joined or added."""

    def __init__(self, widths, block, down, up, add=False, outputs=3, dims=3):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.add = add
        self.encode = nn.ModuleList(block(i, o, n) for n, (i, o) in enumerate([(1, widths[0]), *pairs]))
        self.down = nn.ModuleList(down(n) for n in range(len(pairs)))
        self.up = nn.ModuleList(up(wide, narrow) for narrow, wide in pairs)
        self.decode = nn.ModuleList(block(narrow * (1 if add else 2), narrow, 0) for narrow, _ in pairs)
        self.head = CONV[dims](widths[0], outputs, 1)

    def forward(self, x):
        skips = [self.encode[0](x)]
        for down, encode in zip(self.down, self.encode[1:], strict=False):
            skips.append(encode(down(skips[-1])))
        x = skips.pop()
        for up, decode in zip(self.up[::-1], self.decode[::-1], strict=False):
            x, skip = up(x), skips.pop()
            for axis in range(2, x.ndim):
                if margin := int(skip.shape[axis] - x.shape[axis]) // 2:
                    skip = skip[(slice(None),) * axis + (slice(margin, -margin),)]
            x = decode(x + skip if self.add else torch.cat([skip, x], 1))
        return self.head(x).sigmoid()


class Residual(nn.Module):
    def __init__(self, i, o, _level):
        super().__init__()
        self.first, self.last = unit(i, o, (1, 3, 3)), unit(o, o, (1, 3, 3))
        self.body = nn.Sequential(unit(o, o), unit(o, o))

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.body(x))


def unit(i, o, size=(3, 3, 3), stride=1, norm=None, activation=nn.ReLU):
    convolution = CONV[len(size)](i, o, size, stride, [k // 2 for k in size])
    return nn.Sequential(convolution, (norm or NORM[len(size)])(o), activation(inplace=True))


def dense(*layers, dims=3):
    """ZNN's sliding-window form: (kernel, channels) is a convolution, (window, 0) a dilating max filter."""
    modules, channels, dilation = [], 1, (1,) * dims
    for size, width in layers:
        if width:
            modules += [CONV[dims](channels, width, size, dilation=dilation), nn.ReLU(inplace=True)]
            channels = width
        else:
            modules.append(POOL[dims](size, 1, dilation=dilation))
            dilation = tuple(d * k for d, k in zip(dilation, size, strict=False))
    return nn.Sequential(*modules[:-1], nn.Sigmoid())


def unet():
    return UNet(
        [32, 64, 128, 256],
        lambda i, o, _: nn.Sequential(unit(i, o), unit(o, o)),
        lambda _: nn.MaxPool3d(2),
        lambda i, o: nn.ConvTranspose3d(i, o, 2, 2),
    )


def nnunet():
    style = {"norm": lambda c: nn.InstanceNorm3d(c, affine=True), "activation": nn.LeakyReLU}
    return UNet(
        [32, 64, 128, 256, 320],
        lambda i, o, level: nn.Sequential(unit(i, o, stride=2 if level else 1, **style), unit(o, o, **style)),
        lambda _: nn.Identity(),
        lambda i, o: nn.ConvTranspose3d(i, o, 2, 2),
    )


def rsunet():
    return UNet(
        [28, 36, 48, 64, 80],
        Residual,
        lambda _: nn.MaxPool3d((1, 2, 2)),
        lambda i, o: nn.ConvTranspose3d(i, o, (1, 2, 2), (1, 2, 2)),
        add=True,
    )


def n4():
    pool = ((2, 2), 0)
    return dense((4, 48), pool, (5, 48), pool, (4, 48), pool, (4, 48), pool, (3, 200), (1, 2), dims=2)


def dense5():
    pool = ((2, 2, 2), 0)
    return dense((5, 40), pool, (5, 40), pool, (5, 40), (5, 40), (5, 40), (5, 3))


def dense7():
    return dense((7, 16), (7, 24), (7, 32), (7, 32), (7, 32), (7, 32), (1, 1))


def odd_unet():
    return UNet(
        [21, 43, 77],
        lambda i, o, _: nn.Sequential(unit(i, o, (1, 5, 5), activation=nn.ELU), unit(o, o, activation=nn.ELU)),
        lambda _: nn.AvgPool3d(2),
        lambda i, o: nn.Sequential(nn.Conv3d(i, o, 1), nn.Upsample(scale_factor=2, mode="trilinear")),
    )


def odd_dense():
    return dense(((3, 7, 7), 18), ((1, 2, 2), 0), ((2, 4, 4), 27), (5, 45), ((2, 2, 2), 0), (3, 45), (1, 5))


def separable():
    def block(i, o, _level):
        depthwise = [nn.Conv3d(o, o, 5, padding=2, groups=o), nn.BatchNorm3d(o)]
        return nn.Sequential(unit(i, o, (1, 1, 1)), *depthwise, unit(o, 2 * o, (1, 1, 1)), nn.Conv3d(2 * o, o, 1))

    return UNet([24, 48, 96], block, lambda _: nn.MaxPool3d(2), lambda i, o: nn.ConvTranspose3d(i, o, 2, 2), add=True)


# name: (builder, input shape for inference, input shape for a training step)
NETWORKS = {
    "unet": (unet, (64, 96, 96), (64, 64, 64)),
    "nnunet": (nnunet, (64, 96, 96), (64, 64, 64)),
    "rsunet": (rsunet, (20, 192, 192), (16, 128, 128)),
    "n4": (n4, (606, 606), (350, 350)),
    "dense5": (dense5, (120, 120, 120), (96, 96, 96)),
    "dense7": (dense7, (96, 96, 96), (68, 68, 68)),
    "odd_unet": (odd_unet, (24, 132, 132)),
    "odd_dense": (odd_dense, (50, 130, 130)),
    "separable": (separable, (44, 84, 100)),
}


def seeded(builder):
    """Weights that keep activations near unit scale, so that a wrong layer shows in the output."""
    torch.manual_seed(0)
    network = builder()
    for module in network.modules():
        if isinstance(module, tuple(CONV.values())):
            nn.init.kaiming_normal_(module.weight, a=0.5)
        elif isinstance(module, nn.BatchNorm3d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.7, 1.4)
    return network


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for name, (builder, *shapes) in NETWORKS.items():
        for mode, shape in zip(("infer", "train"), shapes, strict=False):
            # Folding would merge batch normalisation into the weights, and a training step must pay for it.
            options = {"opset_version": 17, "dynamo": False, "do_constant_folding": mode == "infer"}
            torch.onnx.export(
                seeded(builder).eval(), torch.zeros(1, 1, *shape), folder / f"{name}_{mode}.onnx", **options
            )
