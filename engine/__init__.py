"""The Python API. Each name loads on first use, so importing this package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "bench_convolutions": ".benchmarks.convolutions",
    "bench_network": ".benchmarks.network",
    "bench_suite": ".benchmarks.suite.api",
    "gradcheck": ".checking.api",
    "evaluate": ".commands.evaluate",
    "measure": ".commands.measure",
    "segment": ".commands.segment",
    "show": ".commands.show",
    "describe": ".commands.info",
    "InputError": ".errors",
    "forecast": ".inference.api",
    "predict": ".inference.api",
    "predict_many": ".inference.api",
    "Predictor": ".inference.predictor",
    "export": ".commands.export",
    "load_model": ".networks.loading",
    "load_network": ".networks.loading",
    "Model": ".networks.model",
    "Network": ".networks.network",
    "Trainer": ".training.api",
    "train": ".training.api",
    "curvature": ".training.derivatives",
    "hvp": ".training.derivatives",
    "jvp": ".training.derivatives",
}

if TYPE_CHECKING:  # The same names, for type checkers and editors.
    from .benchmarks.convolutions import bench_convolutions as bench_convolutions
    from .benchmarks.network import bench_network as bench_network
    from .benchmarks.suite.api import bench_suite as bench_suite
    from .checking.api import gradcheck as gradcheck
    from .commands.evaluate import evaluate as evaluate
    from .commands.export import export as export
    from .commands.info import describe as describe
    from .commands.measure import measure as measure
    from .commands.segment import segment as segment
    from .commands.show import show as show
    from .errors import InputError as InputError
    from .inference.api import forecast as forecast
    from .inference.api import predict as predict
    from .inference.api import predict_many as predict_many
    from .inference.predictor import Predictor as Predictor
    from .networks.loading import load_model as load_model
    from .networks.loading import load_network as load_network
    from .networks.model import Model as Model
    from .networks.network import Network as Network
    from .training.api import Trainer as Trainer
    from .training.api import train as train
    from .training.derivatives import curvature as curvature
    from .training.derivatives import hvp as hvp
    from .training.derivatives import jvp as jvp
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__
