"""What is already in a result's place: this very result, something that may be replaced, or something that may not."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...engine.errors import InputError
from ..geometry import ROUNDING, Geometry
from ..stores.url import on_disk
from ..volume import SMALL, Volume, open_volume
from .identity import Identity, in_terms_of_0_3, stamp
from .writer import Writer


def is_in_place(writer: Writer, job: Identity, overwrite: bool, inputs: Sequence[Volume | Path | str]) -> bool:
    """Tell whether this very result is in place. Anything else there is an error, unless it may be overwritten."""
    existing = writer.existing()
    if existing is not None:
        found = None if overwrite else existing.get("znn_job")
        if found == stamp(job) or (found == stamp(in_terms_of_0_3(job)) and _is_current(writer, inputs)):
            return True
        writer.check_replaceable()
        if not overwrite:
            raise InputError(
                f"{writer.address} already exists, and is not the result of this command with these inputs. "
                "Choose another output, or replace it with --overwrite."
            )
    if writer.target.exists() and not os.access(writer.target, os.W_OK):
        raise InputError(f"{writer.target} is read-only. Choose another output, or make it writable.")
    return False


def _is_current(writer: Writer, inputs: Sequence[Volume | Path | str]) -> bool:
    """Check a result of znn 0.3 for what its stamp leaves out: its geometry, and the files behind an input's links."""
    large = [each for each in inputs if isinstance(each, Volume) and each.nbytes > SMALL]
    written = writer.target.stat().st_mtime_ns
    linked = (file for each in large if isinstance(each.path, Path) and each.path.is_file() for file in each.files[1:])
    wanted = writer.layout.geometry
    is_placed = np.array_equal(wanted.affine, Geometry.of(wanted.voxel_size).affine) or np.allclose(
        open_volume(writer.address).geometry.affine, wanted.affine, rtol=ROUNDING, atol=ROUNDING * wanted.sides.min()
    )
    return is_placed and all(file.stat().st_mtime_ns <= written for file in on_disk(linked))
