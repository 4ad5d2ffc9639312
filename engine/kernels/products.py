"""The matrix products of one point of a schedule: their offset tables, and what each prefetches."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from .gemm import PRODUCT, STREAMS, Folded, Real, TwoRows, gemm, row_table
from .machine import LINE, SHARED_CACHE_SHARE
from .memory import Workspace, address, strides
from .schedule import Schedule


class Phase(NamedTuple):
    """Outputs that use the same taps. All but a strided, transposed, direct convolution have one phase."""

    rows: np.ndarray  # Byte offsets in the source, of each output's window,
    depth: np.ndarray  # and within a window, of each tap and channel.
    results: np.ndarray
    taps: tuple[slice, ...]  # Of the weights.


def dense_steps(sizes: Sequence[int], item: int) -> tuple[int, int, int]:
    return sizes[1] * sizes[2] * item, sizes[2] * item, item


def _offsets(*axes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Every sum of one offset from each axis, with the last axis varying fastest."""
    return sum(np.ix_(*(np.asarray(axis, np.int64) for axis in axes)), np.zeros((), np.int64)).ravel()


@lru_cache(64)
def phases(s: Schedule, steps: tuple[int, ...] = ()) -> list[Phase]:
    """`steps` are those of a direct convolution's window, if that is not a dense copy."""
    parts, patterns = [1] if s.problem.depthwise else s.problem.parts, s.problem.patterns
    places = (
        (offset, *np.divmod(np.arange(count), s.vectors.lanes))
        for count, offset in zip(parts, s.part_offsets, strict=False)
    )
    channels = np.concatenate([offset + vector * s.item + lane * s.vectors.item for offset, vector, lane in places])
    if not s.direct:
        return [Phase(np.arange(s.block) * s.rows[0], channels, np.arange(s.block) * s.rows[1], ())]
    source, out = steps or dense_steps(s.window, s.source_voxel), dense_steps(s.tile, s.result_voxel)
    rows = _offsets(*(np.arange(m) * p.step * step for m, p, step in zip(s.groups, patterns, source, strict=True)))
    result = []
    for phase in product(*(range(len(pattern.phases)) for pattern in patterns)):
        reads, writes, taps = [], [], []
        for axis, (index, pattern) in enumerate(zip(phase, patterns, strict=True)):
            reads.append([offset * source[axis] for _, offset in pattern.phases[index]])
            writes.append(np.arange(index, s.tile[axis], len(pattern.phases)) * out[axis])
            used = [tap for tap, _ in pattern.phases[index]] or [0]
            taps.append(slice(used[0], used[-1] + 1, used[1] - used[0] if len(used) > 1 else 1))
        result.append(Phase(rows, _offsets(*reads, channels), _offsets(*writes), tuple(taps)))
    return result


def panel_place(s: Schedule, panel: range) -> tuple[int, int]:
    """The offset of a panel within a point's weights or sums, and the step between its rows."""
    if s.direct:
        return panel.start * s.item, s.out_voxel
    return s.problem.channels * panel.start * s.item, len(panel) * s.item


def _in_pairs(offsets: np.ndarray, gap: int) -> bool:
    return len(offsets) % 2 == 0 and bool((offsets[1::2] - offsets[::2] == gap).all())


def _direct_prefetches(s: Schedule, form: Real) -> tuple[int, int, int]:
    """Its weights stay near. The first stream fetches what the sink will write, and the last what is read only once."""
    return form.columns, 0, -(-form.rows(s.vectors) * form.run * s.vectors.item // LINE)


def _product(
    s: Schedule, workspace: Workspace, panel: range, phase: Phase, form: Real, ahead: Sequence[int], **fields: int
) -> list[int]:
    """A row of `PRODUCT`. Each stream prefetches its bytes of `ahead`, evenly over the product of a whole block."""
    if (
        form == Real(1)
        and _in_pairs(phase.rows, 4)
        and _in_pairs(phase.results, s.vectors.size)
        and s.vectors.item == 4
    ):
        form, fields["rows"] = TwoRows(1), fields["rows"] // 2
        phase = phase._replace(rows=phase.rows[::2], results=phase.results[::2])
    steps = max(-(-len(phase.rows) // form.rows(s.vectors)) * len(phase.depth) // form.run, 1)
    prefetches = _direct_prefetches(s, form) if s.direct and not s.problem.gradient else form.prefetches
    for name, size, lines in zip(STREAMS, ahead, prefetches, strict=True):
        fields[name] = min(-(-size // steps), lines * LINE)
    fields["a_rows"], fields["c_rows"] = (workspace.table(row_table(rows)) for rows in (phase.rows, phase.results))
    fields["a_depth"] = workspace.table(phase.depth[:: form.run] + s.problem.depthwise * panel.start * s.item)
    folded = isinstance(form, Folded)
    fields["code"] = gemm(
        s.vectors.narrowed(form.run * s.result_voxel // s.vectors.item) if folded else s.vectors, form, prefetches
    )
    return [fields.get(name, 0) for name in PRODUCT.names or ()]


def value_products(
    s: Schedule, workspace: Workspace, fresh: int, written: int, steps: tuple[int, ...] = ()
) -> list[list[int]]:
    """Results from source and weights. Each product also fetches its share of `fresh` bytes of the tensors."""
    products: list[list[int]] = []
    start, share = 0, 0 if s.direct else s.block * s.rows[0] // len(s.panels)
    for phase in phases(s, steps):
        for panel in s.panels:
            (offset, step), form = panel_place(s, panel), s.value_form(panel)
            size = written if s.direct else len(phase.depth) * step
            fields = {"b": start + offset, "b_step": s.result_voxel if s.direct else step, "c": panel.start * s.item}
            fields |= {"rows": len(phase.rows) // s.block, "steps": len(phase.depth) // form.run}
            fields |= {"next_weights": size, "next_tiles": len(products) * share}
            products.append(_product(s, workspace, panel, phase, form, (size, share, fresh), **fields))
        start += len(phase.depth) * s.result_voxel
    return products


def gradient_products(s: Schedule, workspace: Workspace, fresh: int) -> list[list[int]]:
    """Sums from the transposed source and the partner. They lie as weights do: by channel, then by tap."""
    products: list[list[int]] = []
    (phase,), share = phases(s), s.block * s.rows[1] // len(s.panels)
    rows = phase.depth.reshape(-1, s.problem.channels).T.ravel()
    for panel in s.panels:
        offset, step = panel_place(s, panel)
        size = 0 if s.direct else len(rows) * step
        fields = {"b": panel.start * s.item, "b_step": s.out_voxel, "c": offset}
        fields |= {"rows": len(rows), "steps": len(phase.rows) // s.block}
        fields |= {"next_weights": size, "next_tiles": len(products) * share}
        transposed = Phase(rows, phase.rows, np.arange(len(rows)) * step, ())
        products.append(_product(s, workspace, panel, transposed, s.form(len(panel)), (size, share, fresh), **fields))
    return products


def upcoming(
    s: Schedule, source: Sequence[np.ndarray], partner: Sequence[np.ndarray], across: int
) -> tuple[np.ndarray, int]:
    """What each of a block's products is to fetch from memory, as rows of `UPCOMING`, and how many bytes.

    A row of `across` tiles sweeps stretches of memory from end to end: some rows of each of its planes, or single rows
    if it is dilated along y. A block fetches, from each stretch, the part that later blocks will need.
    """
    (gap_z, gap_y, _), stretches = (stencil.spacing for stencil in s.problem.stencils), []
    moves = [groups * pattern.step for groups, pattern in zip(s.groups, s.problem.patterns, strict=True)]
    for side, (arrays, size, move) in enumerate(((source, s.window, moves), (partner, s.tile, s.tile))):
        for array in arrays:
            n, z, y, _ = strides(array)
            cached = gap_z * size[0] * z < SHARED_CACHE_SHARE * s.threads  # The planes that the last tiles shared.
            rows = range(0, size[1] * gap_y, gap_y) if gap_y > 1 else [size[1]]
            tile = (y if gap_y > 1 else y * move[1]) / across
            for plane, row in product(range(max(size[0] - move[0], 0) * cached, size[0]), rows):
                start = address(array) + plane * gap_z * z + row * y + (s.block + s.problem.stencils[2].spacing) * tile
                stretches.append((start, n, z, y, tile, 3 * side))
    calls = s.points * len(s.panels) * (len(phases(s)) if s.direct else 1)
    table = np.array(stretches)
    ends = np.cumsum(table[:, 4] * s.block)
    at = np.arange(calls) * (ends[-1] / calls)
    index = np.searchsorted(ends, at, "right").clip(max=len(table) - 1)
    chosen = table[index]
    chosen[:, 0] += at - ends[index] + chosen[:, 4] * s.block
    return chosen, int(ends[-1] / calls) + 1
