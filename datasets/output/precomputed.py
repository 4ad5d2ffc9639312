"""Results as Neuroglancer's precomputed volumes, with a pyramid of scales."""

import json
from typing import Any

import numpy as np

from ...engine.errors import InputError
from ..box import Triple
from ..formats.precomputed import DRIVER, OWN, REMAINDER
from .bucket import BucketWriter
from .metadata import own_attributes
from .pyramid import level_factors
from .tensors import TensorWriter

_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "float32")


class PrecomputedWriter(TensorWriter):
    """Writes object ids as a segmentation, compressed if they have 32 bits or more, and all else as a raw image."""

    header = "info"
    usual_chunk = (64, 64, 64)

    def room(self) -> int:
        if self.layout.dtype.name not in _TYPES:
            raise InputError(f"Precomputed volumes cannot hold {self.layout.dtype}. Write a .zarr instead.")
        return super().room()

    def headers(self, chunk: Triple) -> dict[str, bytes]:
        scales = [self._scale(number, chunk) for number in range(len(self.steps))]
        for scale in scales:
            scale["chunk_sizes"] = [scale.pop("chunk_size")]
        info = {"@type": "neuroglancer_multiscale_volume", **self._volume(), "scales": scales}
        return {self.header: json.dumps(info | {OWN: own_attributes(self.layout)}).encode()}

    def level_spec(self, number: int, chunk: Triple) -> tuple[str, dict[str, Any]]:
        scale = self._scale(number, chunk)
        del scale[REMAINDER]
        return "", {"driver": DRIVER, "multiscale_metadata": self._volume(), "scale_metadata": scale}

    def parsed(self, header: dict[str, Any]) -> tuple[dict[str, Any], int]:
        return header[OWN], len(header["scales"])

    def arranged(self, tensor: Any) -> Any:
        return tensor.T if self.is_averaged else tensor.T[0]

    def _volume(self) -> dict[str, Any]:
        kind = "image" if self.is_averaged else "segmentation"
        return {"type": kind, "data_type": self.layout.dtype.name, "num_channels": len(self.channels)}

    def _scale(self, number: int, chunk: Triple) -> dict[str, Any]:
        """Describe a level. Its lists are x,y,z."""
        geometry, factor = self.layout.geometry, level_factors(self.layout)[number]
        start = geometry.offset / geometry.sides / factor
        lists = {
            "size": -(-np.array(self.layout.box.shape) // factor),
            "resolution": factor * (geometry.sides if geometry.has_unit else 1),
            "voxel_offset": start.round().astype(int),
            REMAINDER: start - start.round(),
            "chunk_size": np.array(self.usual_chunk if number else chunk),
        }
        encoding: dict[str, Any] = {"encoding": "raw"}
        if not self.is_averaged and self.layout.dtype.name in ("uint32", "uint64"):
            encoding = {"encoding": "compressed_segmentation", "compressed_segmentation_block_size": [8, 8, 8]}
        return {"key": str(number), **{key: each[::-1].tolist() for key, each in lists.items()}, **encoding}


class BucketPrecomputedWriter(BucketWriter, PrecomputedWriter):
    """Writes a precomputed volume to a bucket."""
