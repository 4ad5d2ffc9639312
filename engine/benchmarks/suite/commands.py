"""Each command through the Python API and as a process, beside the part of its work that cannot be avoided."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from timeit import timeit
from typing import Any, Literal

import h5py
import numpy as np
import onnx
from scipy import ndimage

from ....datasets.box import Triple
from ...checking.api import gradcheck
from ...commands.demo import run_demo
from ...commands.evaluate import evaluate
from ...commands.export import export
from ...commands.info import describe
from ...commands.measure import measure
from ...commands.segment import segment
from ...commands.show import show
from ...inference.api import predict, predict_many
from ...metrics.membranes import THRESHOLDS
from ...networks.model import Model, load_state
from ...training.api import train
from ..network import bench_network
from .rows import Figures, Order, Timing
from .samples import affinities, image_and_ids

SIZES = {"tiny": (21, 45, 47), "large": (90, 170, 190)}
TRAINING: dict[str, dict[str, Any]] = {  # The large network is the default one.
    "tiny": {"steps": 5, "patch": "12,20,20", "batch": 1, "widths": "16,16"},
    "large": {"steps": 20, "patch": "40,56,56", "batch": 1},
}
DEMO_STEPS = 20
MANY = 20  # Volumes in one command.
FUNCTIONS: dict[str, Callable[..., object]] = {"info": describe, "infer": predict, "eval": evaluate}
FUNCTIONS |= {"train": train, "segment": segment, "export": export, "gradcheck": gradcheck}
FUNCTIONS |= {"measure": measure, "show": show}
ZNN = "from znn.cli.main import main; main()"


@dataclass(frozen=True)
class TimedCall:
    """A command to time, and a `bound` that measures the seconds of what it is shown `beside`."""

    command: str
    arguments: Callable[[], list[Any]]  # Anew for each run, since a finished output would be recognised.
    options: Callable[[], dict[str, Any]]
    beside: str | None  # None if that library is not installed.
    bound: Callable[[], float]

    def through_api(self) -> None:
        arguments = self.arguments()
        function = predict_many if any(isinstance(each, list) for each in arguments) else FUNCTIONS[self.command]
        function(*arguments, **self.options())

    def as_process(self, **environment: str) -> None:
        words = [word for each in self.arguments() for word in (each if isinstance(each, list) else [each])]
        flags = [f"--{name}={value}" for name, value in self.options().items()]
        _python(ZNN, self.command, *words, *flags, **environment)


def time_commands(order: Order) -> list[Timing]:
    """Time each command on a tiny and a large input."""
    start = cache(lambda library: order.best(partial(_python, f"import {library}")))

    def api(call: TimedCall) -> Figures:
        seconds = order.best(call.through_api)
        return (seconds, call.beside, call.bound()) if call.beside else (seconds, None, None)

    def process(call: TimedCall) -> Figures:
        seconds = order.best(call.as_process)
        if not call.beside:
            return seconds, None, None
        return seconds, f"import numba + {call.beside}", start("numba") + call.bound()

    def demo() -> Figures:
        seconds = order.best(lambda: run_demo(order.fresh("demo"), DEMO_STEPS, order.settings.cores))
        run = order.folder / "out/demo/run"
        step = bench_network(run, "train", None, min(order.repeats, 3), **order.options).seconds
        return seconds, "its steps", DEMO_STEPS * load_state(run / "checkpoint.h5")["settings"]["batch"] * step

    def cold(call: TimedCall) -> Figures:
        seconds = timeit(partial(call.as_process, ZNN_CACHE=mkdtemp(dir=order.folder)), number=1)
        return seconds, "a warm cache", order.best(call.as_process)

    rows: dict[str, Callable[[], Figures]] = {
        "help": lambda: (order.best(partial(_python, ZNN, "--help")), "import typer", start("typer"))
    }
    for size in SIZES:
        inputs = _Inputs(order, size)
        for name, call in inputs.calls().items():
            rows[f"{name}/{size}/api"] = partial(api, call)
            if "/" not in name:
                rows[f"{name}/{size}/process"] = partial(process, call)
        if size == "large":
            rows["train/cold"] = partial(cold, inputs.training("ids", "affinities", steps=1))
    return order.time("commands", rows | {"demo/api": demo})


def _with_skimage(name: str) -> str | None:
    return f"skimage {name}" if find_spec("skimage") else None


def _watershed(affinities: np.ndarray) -> object:
    return import_module("skimage.segmentation").watershed(-affinities.mean(0).round(1))


def _voi(found: np.ndarray, truth: np.ndarray) -> object:
    return import_module("skimage.metrics").variation_of_information(found, truth)


def _regionprops(ids: np.ndarray, image: np.ndarray) -> object:
    """Tabulate those of `measure`'s columns that scikit-image has. It has no surface in 3D."""
    names = ["label", "area", "centroid", "bbox", "inertia_tensor", "inertia_tensor_eigvals"]
    names += [f"intensity_{name}" for name in ("mean", "std", "min", "max")]
    return import_module("skimage.measure").regionprops_table(ids, image, names)


def _imshow(image: np.ndarray, ids: np.ndarray, path: Path) -> None:
    """Save the three middle planes with their ids over them, in as many pixels as `show` does."""
    figure = import_module("matplotlib.figure").Figure((14, 14), dpi=100)
    for axis, axes in enumerate(figure.subplots(2, 2).flat[:3]):
        axes.imshow(image.take(image.shape[axis] // 2, axis), cmap="gray")
        axes.imshow(ids.take(ids.shape[axis] // 2, axis) % 20, cmap="tab20", alpha=0.35, interpolation="nearest")
    figure.savefig(path)


def _label_sections(interior: np.ndarray, truth: np.ndarray) -> None:
    for section in interior:
        for threshold in THRESHOLDS:
            ndimage.label(section > threshold)


def _python(script: str, *words: object, **environment: str) -> None:
    command = [sys.executable, "-P", "-c", script, *map(str, words)]
    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)


class _Inputs:
    """The files and the model of one size, made when a row first needs them."""

    def __init__(self, order: Order, size: str):
        self.order, self.shape, self.settings = order, SIZES[size], TRAINING[size]
        self.folder, self.threads = Path(mkdtemp(dir=order.folder)), {"threads": order.settings.cores}

    def calls(self) -> dict[str, TimedCall]:
        """Return the calls by name. Variants, which have a slash in their names, are timed through the API alone."""
        order, at, run, threads = self.order, self.address, lambda: self.run, lambda: self.threads
        return {
            "info": self._beside("info", ["image"], {}, "numpy", lambda x: (x.min(), x.max(), x.mean(), x.std())),
            "train": self.training("ids", "affinities"),
            "train/malis": self.training("ids", "affinities", malis="constrained"),
            "train/classes": self.training("classes", "classes"),
            "train/values": self.training("values", "values"),
            "infer": TimedCall(
                "infer",
                lambda: [run(), at("image"), order.fresh("a.h5")],
                threads,
                "the network",
                partial(self._inference, self.shape),
            ),
            "infer/many": TimedCall(
                "infer",
                lambda: [run(), self.small_files, order.fresh("results")],
                threads,
                "the network",
                lambda: MANY * self._inference(SIZES["tiny"]),
            ),
            "segment": TimedCall(
                "segment",
                lambda: [at("affinities"), order.fresh("a.h5")],
                lambda: self.threads | {"task": "affinities"},
                _with_skimage("watershed"),
                lambda: order.best(lambda: _watershed(self.read("affinities"))),
            ),
            "eval": self._scoring("instances", "shifted", "ids", _with_skimage("VOI"), _voi),
            "eval/membranes": self._scoring("membranes", "values", "classes", "scipy label", _label_sections),
            "eval/classes": self._scoring(
                "classes", "values", "classes", "numpy", lambda x, y: ((x > 0.5) != y).mean()
            ),
            "eval/values": self._scoring("values", "values", "image", "numpy", lambda x, y: np.square(x - y).mean()),
            "measure": TimedCall(
                "measure",
                lambda: [at("ids"), order.fresh("a.csv")],
                lambda: self.threads | {"image": at("image")},
                _with_skimage("regionprops"),
                lambda: order.best(lambda: _regionprops(self.read("ids"), self.read("image"))),
            ),
            "show": TimedCall(
                "show",
                lambda: [at("image"), at("ids")],
                lambda: {"out": order.fresh("a.png")},
                "matplotlib",
                lambda: order.best(lambda: _imshow(self.read("image"), self.read("ids"), order.fresh("a.png"))),
            ),
            "export": TimedCall("export", lambda: [run(), order.fresh("a.onnx")], dict, "onnx", self._onnx),
            "gradcheck": TimedCall("gradcheck", lambda: [run()], threads, "a training step", self._step),
        }

    def training(self, label: str, task: str, **changes: Any) -> TimedCall:
        settings = self.settings | self.threads | {"task": task} | changes

        def options() -> dict[str, Any]:
            return settings | {
                "image": self.address("image"),
                "label": self.address(label),
                "out": self.order.fresh("run"),
            }

        return TimedCall("train", list, options, "its steps", lambda: int(settings["steps"]) * self._step())

    def _scoring(
        self, task: str, prediction: str, truth: str, library: str | None, score: Callable[..., object]
    ) -> TimedCall:
        return self._beside("eval", [prediction, truth], {"task": task}, library, score)

    def _beside(
        self, command: str, names: list[str], options: dict, library: str | None, peer: Callable[..., object]
    ) -> TimedCall:
        """Return a command on some volumes, beside a library's function of them, which must read them too."""
        bound = partial(self.order.best, lambda: peer(*map(self.read, names)))
        return TimedCall(command, lambda: list(map(self.address, names)), options.copy, library, bound)

    @cached_property
    def file(self) -> Path:
        (image, ids), path = image_and_ids(self.shape), self.folder / "volumes.h5"
        with h5py.File(path, "w") as file:
            file.update(image=image, ids=ids, shifted=np.roll(ids, 2, 1), affinities=affinities(self.shape))
            file.update(classes=(image > 140).astype(np.uint8), values=image / np.float32(255))
        return path

    def address(self, name: str) -> str:
        return f"{self.file}:/{name}"

    def read(self, name: str) -> np.ndarray:
        with h5py.File(self.file) as file:
            return file[name][()]

    @cached_property
    def small_files(self) -> list[Path]:
        paths = [self.folder / f"{number}.npy" for number in range(MANY)]
        for path in paths:
            np.save(path, image_and_ids(SIZES["tiny"])[0])
        return paths

    @cached_property
    def run(self) -> Path:
        options = self.training("ids", "affinities", steps=1).options()
        options["out"] = self.folder / "run"
        train(**options)
        return self.folder / "run"

    def _network(self, mode: Literal["infer", "train"], shape: Any = None) -> float:
        return bench_network(self.run, mode, shape, min(self.order.repeats, 3), **self.order.options).seconds

    def _inference(self, shape: Triple) -> float:
        return self._network("infer", Model.load(self.run / "model.h5").network.geometry.input_shape(shape))

    def _step(self) -> float:
        return self._network("train")

    def _onnx(self) -> float:
        path = export(self.run, self.folder / "model.onnx")
        return self.order.best(lambda: onnx.save(onnx.load(path), self.order.fresh("a.onnx")))
