"""Measure the gain of `torch.compile(module, backend="znn")` over eager PyTorch, as docs/from-pytorch.md reports it.

python torch_compile.py unets                    one patch through each of MONAI's 3D U-Nets, with random weights
python torch_compile.py monai VOLUME             MONAI's sliding_window_inference on a volume
python torch_compile.py cellpose VOLUME MODEL    Cellpose 3's eval on a volume's middle section, with a model's file
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from znn.datasets.volume import open_volume


def monai_networks():
    from monai.networks import nets

    return {
        "DynUNet": partial(nets.DynUNet, 3, 1, 2, [3] * 5, [1, 2, 2, 2, 2], [2] * 4),  # nnU-Net's design
        "UNet": partial(nets.UNet, 3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch"),
        "BasicUNet": partial(nets.BasicUNet, 3, 1, 2),
        "SegResNet": partial(nets.SegResNet, 3, 16, 1, 2),
    }


def compare(name, eager, compiled, args):
    """Print the best time of each function, taking turns after a first call, and return their results."""
    clock, times, results = time.process_time if args.cpu_time else time.perf_counter, ([], []), [None, None]
    for _ in range(1 + args.repeats):
        for i, function in enumerate((eager, compiled)):
            start = clock()
            results[i] = function()
            times[i].append(clock() - start)
    slow, fast = (min(each[1:]) for each in times)
    print(f"{name}: eager {slow:.3f} s, znn {fast:.3f} s, {slow / fast:.1f}x; first call {times[1][0]:.1f} s")
    return results


def report(wanted, got):
    print(f"  largest difference {abs(wanted - got).max():.1e}, in values up to {abs(wanted).max():.1f}")


def unets(args):
    for name, make in monai_networks().items():
        network, patch = make().eval(), torch.randn(1, 1, *[args.patch] * 3)
        compiled = torch.compile(network, backend="znn")
        report(*compare(name, partial(network, patch), partial(compiled, patch), args))


def monai(args):
    from monai.data import MetaTensor
    from monai.inferers import sliding_window_inference

    voxels = open_volume(args.volume).read()[:1].astype(np.float32)
    image, network = MetaTensor((voxels[None] - voxels.mean()) / voxels.std()), monai_networks()["DynUNet"]().eval()
    slide = partial(sliding_window_inference, image, args.patch, 1, mode="gaussian")
    wanted, got = compare("MONAI", partial(slide, network), partial(slide, torch.compile(network, backend="znn")), args)
    report(wanted, got)
    print(f"  labels differ in {(wanted.argmax(1) != got.argmax(1)).sum():,} of {voxels.size:,} voxels")


def cellpose(args):
    from cellpose.models import CellposeModel

    sections = open_volume(args.volume).read()[0]
    models = [CellposeModel(pretrained_model=args.model.name) for _ in range(2)]
    models[1].net = torch.compile(models[1].net, backend="znn")
    calls = [partial(model.eval, sections[len(sections) // 2], channels=[0, 0]) for model in models]
    (wanted, flows, _), (got, our_flows, _) = compare("Cellpose", *calls, args)
    report(flows[1], our_flows[1])
    print(f"  {wanted.max()} masks, which differ in {(wanted != got).sum():,} of {wanted.size:,} pixels")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["unets", "monai", "cellpose"])
    parser.add_argument("volume", nargs="?")
    parser.add_argument("model", nargs="?", type=open, help="a file, so that Cellpose downloads nothing")
    parser.add_argument("--patch", type=int, default=64, help="the side of a 3D patch, in voxels")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, on a machine that is not idle")
    args = parser.parse_args()
    if None in {"unets": [], "monai": [args.volume], "cellpose": [args.volume, args.model]}[args.job]:
        parser.error(f"{args.job} needs more arguments")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    with torch.no_grad():
        globals()[args.job](args)
