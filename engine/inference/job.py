"""One volume through one model."""

import gc
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import cache, cached_property, partial
from os import PathLike
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np

from ...datasets.box import Box, sizes_text, triple
from ...datasets.intensity import Intensities, measure, warn_of_drift
from ...datasets.output import Layout, Output, open_output
from ...datasets.selection import bounds, open_mask, region_of
from ...datasets.volume import SMALL, Volume, open_volume
from ..errors import InputError
from ..networks.model import Model
from ..progress import advance, log
from ..runtime.reserve import Reserve
from .blocks import PIECE, Blocks, comes_in_pieces, make_predictor
from .crew import Crew
from .exact import Exact
from .matching import is_blended
from .memory import BASE_BYTES, warn_if_over
from .options import Options
from .sweep import MOST_SECTIONS
from .tiling import Copies, Tiling, choose_tiling, weigh

_MASKED_TILE = 1 << 24  # Voxels at most. Smaller tiles follow a mask more closely.
_MASK_SAMPLES = 32  # Tiles from which the share that a mask leaves is judged.
_WORTH_KEEPING = 200 << 20  # Bytes of tensors, up to which their memory is kept for the next volume.
_SLACK = 0.05  # The share of the memory that is left for what the allocator holds back.


class Job:
    """Making one checks it and chooses its tiles. `model` is `prepared`."""

    def __init__(self, model: Model, volume: Volume, options: Options, crew: Crew, reserve: Reserve | None = None):
        if crew.is_cluster and model.network.recurrent:
            raise InputError("A recurrent network sweeps its sections in order, so workers cannot help. Run it here.")
        self.model, self.volume, self.crew = model, volume, crew
        self.options = replace(options, threads=crew.threads, mask=None)
        self._reserve = reserve or Reserve()
        self.predictor = make_predictor(model, volume, self.options, self._reserve)
        whole = Box.of(self.predictor.shape)
        self.region = region_of(options.roi, whole)
        self._mask_file = None if options.mask is None else open_volume(options.mask, expected_channels=1)
        self.mask = self._mask_file and open_mask(self._mask_file, whole)
        self._held = volume.nbytes if volume.nbytes <= min(SMALL, crew.memory // 8) and not crew.is_cluster else 0
        decoded = 3 * volume.nbytes // volume.shape[1] if volume.by_section else 0
        self.overhead = BASE_BYTES + max(self._held, decoded)  # The memory that is not a tile's.
        self.tiling = self._tiling()
        self.layout = self._layout()

    @cached_property
    def intensities(self) -> Intensities:
        model, volume = self.model, self.volume
        if model.voxel_size and not volume.voxel_size and volume.path:
            size = sizes_text(model.voxel_size)
            log.info(f"{volume.name} gives no voxel size. If it is not the model's, {size} nm, give --voxel-size.")
        intensities = measure(volume, str(model.normalize))
        if model.intensities:
            warn_of_drift(model.intensities, intensities, volume.name)
        return intensities

    def blocks(self, folder: Path) -> Blocks:
        return Blocks(self.model, self.volume, self.mask, self.intensities, self.options, folder)

    def run(self, out: str | PathLike | None, spared: Sequence[Path | str]) -> np.ndarray | None:
        """`spared` are files that the output must not replace, besides the volume and the mask."""
        began, crew = time.monotonic(), self.crew
        self.volume = self.volume.loaded(self._held)
        inputs = [self.volume, *filter(None, [self._mask_file]), *spared]
        reread = cache(lambda: self.blocks(Path(gettempdir())))
        checksum = None if self.model.network.recurrent else lambda box: reread().checksum(box)
        identity = {} if out is None else self._identity(out)
        with open_output(
            out, self.layout, identity, inputs, self.options.overwrite, crew.is_cluster, crew.spread, checksum
        ) as output:
            reread.cache_clear()
            if output.pending and out is not None:
                largest = sizes_text(max(output.pending, key=lambda box: box.size).shape)
                tiles = "one tile" if len(output.pending) == 1 else f"{len(output.pending)} tiles"
                log.info(f"Predicting {self.volume.name} in {tiles} of {largest}.")
            if output.pending:
                _follow(self._compute(output), sum(box.size for box in output.pending), self.region.size)
            if out is not None and self._reserve.release(_WORTH_KEEPING):
                gc.collect()  # The network's memory is needed for the pyramid.
        if output.pending and out is not None:
            seconds = time.monotonic() - began
            log.info(f"Wrote {out}: {sizes_text(self.layout.shape)} {self.layout.dtype} in {seconds:.1f} s.")
        return output.array

    def _compute(self, output: Output) -> Generator[Box, None, None]:
        blocks = self.blocks(output.folder)
        if self.crew.is_cluster:
            for box, checksum in self.crew.spread(partial(blocks.run_one, output.store, output.layer), output.pending):
                output.record(box, checksum)
                yield box
            return
        blocks.predictor = self.predictor
        del self.predictor
        yield from blocks.run(output.pending, output.store, output.layer, output.record)
        blocks.predictor.report()

    def _tiling(self) -> Tiling:
        predictor, options, memory, network = self.predictor, self.options, self.crew.memory, self.model.network
        copies = self._copies()
        budget = max(int(memory * (1 - _SLACK)) - self.overhead, memory // 8, 1)
        warn_if_over(self.overhead + budget, memory)
        section = self.region.shape[1:]
        if options.tile is None:
            most = _MASKED_TILE if self.mask else np.inf
            tiling = choose_tiling(predictor, budget, copies, self.region, self.crew.workers, most)
            if network.recurrent:
                tiling = weigh(predictor, (min(tiling.tile[0], 4 * MOST_SECTIONS), *section), copies, self.region)
            what = "one patch" if is_blended(self.model) else "its smallest tile"
            what = "one whole section at a time, as a recurrent network must" if network.recurrent else what
            remedy = "Allow more with --memory"
        else:
            tile = triple(options.tile)
            if network.recurrent and not Box.of(tile).contains(Box.of((1, *section))):
                log.warning("A recurrent network sweeps whole sections, so only the z of --tile counts.")
                tile = (tile[0], *section)
            tiling = weigh(predictor, tile, copies, self.region)
            budget = budget if options.memory else budget + memory  # The user's own tile may fill the machine.
            what, remedy = "that --tile", "Give a smaller tile or more --memory"
        if tiling.nbytes > budget:
            raise InputError(
                f"The network needs {(tiling.nbytes + self.overhead) / (1 - _SLACK) / 1e9:.2f} GB to run {what}, "
                f"but may use {memory / 1e9:.2f} GB. {remedy}."
            )
        return tiling

    def _copies(self) -> Copies:
        """A local run reads one tile while it computes another, and every run writes one piece meanwhile."""
        network, item = self.model.network, np.dtype(self.options.dtype).itemsize
        in_pieces = comes_in_pieces(self.predictor, self.mask)
        tiles = 2 if in_pieces or not self.crew.is_cluster else 1
        working = 0 if isinstance(self.predictor, Exact) else 1.5  # Other predictors join or resample what it gives.
        inputs = (item * (3 - self.crew.is_cluster) + self.volume.dtype.itemsize) * network.input_channels
        outputs = item * (tiles + working + bool(self.mask)) * network.output_channels + 2 * bool(self.mask)
        return Copies(inputs, outputs, PIECE * 3 // 2 if in_pieces else np.inf)

    def _layout(self) -> Layout:
        model, volume, region = self.model, self.volume, self.region
        network, scale = model.network, np.array(model.network.geometry.scale, float)
        names = [name for name in network.outputs for _ in range(network.widths[name])]
        attributes = {
            "task": model.task,
            "classes": model.classes,
            "offsets": model.offsets,
            **model.segmentation,
            "outputs": names if len(network.outputs) > 1 else None,
            "region": [region.start, region.stop],
        }
        dtype = np.dtype("uint8" if self.options.uint8 else self.options.dtype)
        shape = (network.output_channels, *self.predictor.shape)
        layout = Layout(shape, dtype, self.tiling.tile, None, attributes, region=region, origin=region.start)
        if volume.voxel_size:
            z, y, x = (scale * volume.voxel_size).tolist()
            layout = replace(layout, voxel_size=(z, y, x))
        if volume.affine is not None:
            to_input = np.diag([*scale[::-1], 1])
            to_input[:3, 3] = (scale[::-1] - 1) / 2
            layout = replace(layout, affine=volume.affine @ to_input)
        if self.mask:
            tiles = list(layout.blocks())
            sample = [tiles[i] for i in np.random.default_rng(0).permutation(len(tiles))[:_MASK_SAMPLES]]
            wanted = sum(bounds(self.mask.read(box)[0], box).size for box in sample)
            layout = replace(layout, share=wanted / sum(box.size for box in sample))
        return layout

    def _identity(self, out: str | PathLike) -> dict[str, Any]:
        """All that decides the result."""
        model = self.model
        flags = {f"--{name}": getattr(self.options, name) for name in ("resample", "overlap", "flips", "dtype")}
        flags |= {"--normalize": model.normalize, "--patch": model.patch if is_blended(model) else None}
        flags["--mask"] = self._mask_file and self._mask_file.fingerprint(out)
        bare = replace(model, normalize=None, patch=None)
        return {"model": bare.fingerprint(), "input": self.volume.fingerprint(out), **flags}


def _follow(finished: Generator[Box, None, None], pending: int, voxels: int) -> None:
    """Show the progress through the `pending` voxels, of so many `voxels` in all."""
    done, began = 0, time.monotonic()
    advance("Predicting", voxels - pending, voxels)
    with closing(finished):
        for box in finished:
            done += box.size
            rate = done / (time.monotonic() - began)
            left = timedelta(seconds=round((pending - done) / rate))
            advance("Predicting", voxels - pending + done, voxels, f"{rate / 1e6:.3g} million voxels/s, {left} left")
