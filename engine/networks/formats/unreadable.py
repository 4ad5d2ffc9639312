"""What to tell a user who gives another tool's files that hold no whole model."""

from pathlib import Path

import h5py

from ..checked_hdf5 import read_hdf5
from .nnunet.layout import is_results

_PYTORCH = (
    "holds PyTorch's weights, which need their network's code. Export the network to ONNX, or run it with "
    'torch.compile(network, backend="znn"): see docs/from-pytorch.md.'
)
_KERAS = "holds a model of Keras or TensorFlow. Convert it to ONNX with tf2onnx, and give the .onnx file."


def why_unreadable(path: Path) -> str | None:
    """Return the cause and the remedy, if a path that no format claims is recognised."""
    if path.is_dir():
        if any(path.glob("weights_*.h5")) or (path / "saved_model.pb").exists():
            return f"{path} {_KERAS}"
        if found := [each.name for each in sorted(path.glob("Dataset*")) if is_results(each)]:
            return f"{path} holds nnU-Net's results by dataset. Give the folder of one: {', '.join(found)}."
        if (path / "plans.json").exists():
            return f"{path} has nnU-Net's plans.json, but no weights. Give the folder that also has fold_0 or fold_all."
    elif path.is_file():
        if path.suffix.lower() in (".pt", ".ckpt", ".pytorch", ".safetensors") or _is_from_torch_save(path):
            return f"{path} {_PYTORCH}"
        if path.suffix.lower() in (".keras", ".pb") or _is_from_keras(path):
            return f"{path} {_KERAS}"
    return None


def _is_from_torch_save(path: Path) -> bool:
    """Tell by a file's first bytes, since Cellpose's models have no suffix."""
    with path.open("rb") as file:
        return (start := file.read(512)).startswith(b"PK") and b"/data.pkl" in start


def _is_from_keras(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with read_hdf5(path) as file:
        return "keras_version" in file.attrs
