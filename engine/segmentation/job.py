"""From a prediction to a finished volume of ids."""

import os
import shutil
import time
from dataclasses import astuple
from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

import numpy as np

from ...datasets.box import Box
from ...datasets.fingerprint import Watch
from ...datasets.output import Layout, Output, disk_needed, mask_address, open_output
from ...datasets.predictions import computed_region, within
from ...datasets.selection import open_mask
from ...datasets.volume import Source, Volume, open_volume
from ..base.block_loop import in_turn
from ..base.memory import BASE_BYTES, warn_if_over
from ..base.progress import advance, log
from ..parallel.executor import Executor
from ..parallel.forecast import WRITTEN_A_SECOND, Forecast
from .agglomeration import CONTACT_BYTES
from .blockwise import BLOCK, CACHE_VERSION, Fragments, block_bytes
from .graph import FRAGMENT_BYTES
from .settings import SegmentSettings

_MERGED_A_SECOND = 1e6  # The edges of the region adjacency graph that a dry run assumes are merged each second.


class Segmentation:
    """Segments one prediction."""

    def __init__(self, prediction: Volume, mask: Source | None, settings: SegmentSettings, executor: Executor):
        self.prediction, self.settings, self.executor = prediction, settings, executor
        self._mask_file = None if mask is None else open_volume(mask, expected_channels=1)
        self.inputs = [prediction, *filter(None, [self._mask_file])]
        self._watch = Watch({"prediction": prediction, "--mask": self._mask_file})
        self.mask = self._mask_file and open_mask(self._mask_file, prediction.box, prediction.geometry)
        region = computed_region(prediction)
        method = settings.method
        executor.block_bytes = block_bytes(region.shape, settings.volume.shape[0], method.offsets, method.margins[1])
        warn_if_over(BASE_BYTES + executor.block_bytes, executor.memory)
        attributes = {
            "task": "instances",
            "region": prediction.attributes.get("region"),
            "mask": mask_address(self._mask_file),
        }
        shape, dtype = prediction.shape[1:], np.dtype(np.uint32)
        self.layout = Layout(shape, dtype, BLOCK, attributes=attributes, region=region, geometry=prediction.geometry)

    def identity(self, out: str | os.PathLike) -> dict[str, Any]:
        """Return all that decides the result at `out`, besides its layout."""
        job = self.settings.identity() | {"mask geometry": self._mask_file and astuple(self._mask_file.geometry)}
        return job | self._watch.fingerprints(out)

    def run(self, out: str | os.PathLike | None, overwrite: bool) -> np.ndarray | None:
        """Write the z,y,x object ids to `out`, or return them."""
        executor, watch = self.executor, self._watch
        job, inputs = {} if out is None else self.identity(out), self.inputs
        with open_output(
            out, self.layout, job, inputs, overwrite, executor.is_cluster, executor.map_unordered, watch=watch
        ) as output:
            if output.pending:  # The block cache is named by job, because a worker may outlive its command.
                self._write(output, output.folder / f"{CACHE_VERSION}-{crc32(str(job).encode()):x}")
        if output.array is None:
            return None
        region = self.layout.wanted
        return np.pad(output.array, list(zip(region.start, np.subtract(self.layout.shape, region.stop), strict=True)))

    def _write(self, output: Output, cache: Path) -> None:
        """Find the fragments, keeping them in the folder `cache`, merge them, and write each block's object ids."""
        settings, executor = self.settings, self.executor
        if output.finished and not cache.exists():  # Their ids may not be those that are found now.
            (output.folder / "outdated").mkdir(exist_ok=True)
        fragments = Fragments(settings.volume, settings.method, executor.map_unordered, cache, self.mask)
        advance("Merging fragments", 0, None)
        graph = fragments.graph(settings.threshold, executor.own_memory)
        objects = graph.objects(settings.threshold, settings.min_size, settings.min_peak)
        del graph  # Its memory is needed for the blocks.
        advance("Merging fragments", 1, 1)
        if outdated := [folder for folder in output.folder.iterdir() if folder != cache]:
            log.info("This result's block cache is lost or from another znn, so its blocks are written again.")
            for block in output.finished:
                output.write(block, objects[fragments.read(block)])
            for folder in outdated:
                shutil.rmtree(folder)
        output.fill(partial(_object_ids, fragments, objects), "Writing objects")
        if objects.any():
            log.info(f"Found {objects.max():,} objects, from {fragments.count:,} fragments.")
        else:
            log.warning("Found no objects. Try a lower --threshold, --background, --min-size or --min-peak.")

    def forecast(self, out: str | os.PathLike | None) -> Forecast:
        """Estimate the job from a trial on one block. All are taken to be like it, whatever the mask."""
        region, executor, count = self.layout.wanted, self.executor, sum(1 for _ in self.layout.blocks())
        disk, free = disk_needed(out, self.layout) if out else (0, 0)
        middle = Box.of((1, 1, 1), np.add(region.start, region.stop) // 2).snap(BLOCK).intersect(region)
        with TemporaryDirectory(prefix="znn-") as folder:
            for part in (Box.of((2, 2, 2), middle.start), middle):  # The first only compiles.
                began, cache = time.monotonic(), Path(folder, str(part.size))
                graph = Fragments(within(self.settings.volume, part), self.settings.method, in_turn, cache).graph()
                contacts = graph.contacts
        seconds, scale = time.monotonic() - began, region.size / middle.size
        seconds = (seconds * scale + disk / WRITTEN_A_SECOND) * ceil(count / executor.concurrency) / count
        seconds += scale * contacts / _MERGED_A_SECOND
        merging = scale * (len(graph.sizes) * FRAGMENT_BYTES + contacts * CONTACT_BYTES)
        cutting = executor.block_bytes * (1 if executor.is_cluster else min(executor.concurrency, count))
        memory = BASE_BYTES + int(max(merging, cutting))
        if BASE_BYTES + merging > executor.own_memory:
            log.warning("Merging the fragments will probably need more --memory than this.")
        return Forecast(str(out), BLOCK, count, seconds, memory, disk, free)


def _object_ids(fragments: Fragments, objects: np.ndarray, block: Box) -> np.ndarray | None:
    """Return a block's object ids, given the object of each fragment, or None if it has no object."""
    ids = objects.take(fragments.read(block))
    return ids if ids.any() else None
