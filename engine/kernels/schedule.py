"""One way to compute one convolution, and the sizes that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd, prod

from .circuits import dense_parts
from .depthwise import run_length
from .gemm import Complex, ComplexDiagonal, Diagonal, Folded, Halved, Paired, PairedHalved, Real, panels
from .machine import LINE, Vectors
from .memory import rounded
from .stencil import Pattern, Stencil
from .transform import scratch_bytes

ALGORITHMS = ("direct", "winograd", "fft")


@dataclass(frozen=True)
class Problem:
    stencils: tuple[Stencil, ...]
    parts: tuple[int, ...]  # The channels of each tensor that makes up the source.
    out: tuple[int, ...]  # n,c,z,y,x of the output, or of the partner
    value: bool = True
    gradient: bool = False  # of the weights
    constant: bool = False  # Whether the weights are transformed once for all runs.
    depthwise: bool = False  # Whether each output channel reads only its own input channel.

    @property
    def channels(self) -> int:
        """That each output channel reads."""
        return 1 if self.depthwise else sum(self.parts)

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        return tuple(stencil.pattern for stencil in self.stencils)

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(stencil.taps for stencil in self.stencils)

    @property
    def flops(self) -> float:
        """Of a direct convolution."""
        each = prod(pattern.taps / len(pattern.phases) for pattern in self.patterns)
        return 2 * each * self.channels * prod(self.out) * (self.value + self.gradient)


def _odd_lines(size: int) -> int:
    """Planes an odd number of lines apart fall in different sets of the cache."""
    return (rounded(size) // LINE | 1) * LINE


@dataclass(frozen=True)
class Schedule:
    """Sizes are in bytes."""

    problem: Problem
    vectors: Vectors
    threads: int
    algorithm: str
    groups: tuple[int, ...]  # Groups of outputs in a tile, on each axis.
    block: int = 1  # Tiles that are multiplied together.
    shared: bool = False  # Whether all threads work on one block, rather than each on its own.

    def __str__(self) -> str:
        sizes = self.window if self.algorithm == "fft" else self.tile
        return self.algorithm if self.direct else f"{self.algorithm} {'×'.join(map(str, sizes))}"

    @property
    def direct(self) -> bool:
        return self.algorithm == "direct"

    @property
    def in_place(self) -> bool:
        """Whether a whole window is read where it lies, and not copied."""
        return self.direct and len(self.problem.parts) == 1 and not self.problem.gradient

    @property
    def slides(self) -> bool:
        """Whether `depthwise` does the work, with no tiles."""
        p, dense = self.problem, all(stencil.stride == 1 for stencil in self.problem.stencils)
        return self.direct and p.depthwise and not p.gradient and dense and run_length(self.vectors, p.taps[2]) > 0

    @property
    def width(self) -> int:
        """Real numbers in a value."""
        return self.form.width

    @property
    def form(self) -> type[Real]:
        """The kind of the products."""
        forms = (Complex, ComplexDiagonal) if self.algorithm == "fft" else (Real, Diagonal)
        return forms[self.problem.depthwise]

    def value_form(self, panel: range) -> Real:
        """Of one panel's product with the weights. Pairs of numbers are loaded as one, so they must be float32."""
        if self.fold > 1:
            return Folded(1, self.fold)
        pairs = self.form is Real and self.adjacent > 1 and self.vectors.item == 4
        half = panel.stop * self.vectors.lanes - self.problem.out[1] >= self.vectors.lanes // 2
        if pairs and len(panel) == 1:
            return Paired(1, min(self.adjacent, 8))
        if pairs and half:
            return (PairedHalved if len(panel) == 2 else Halved)(len(panel), min(self.adjacent, 4))
        return self.form(len(panel), min(self.adjacent, 4))

    @cached_property
    def window(self) -> tuple[int, ...]:
        return tuple(map(Pattern.inputs, self.problem.patterns, self.groups))

    @cached_property
    def tile(self) -> tuple[int, ...]:
        return tuple(map(Pattern.outputs, self.problem.patterns, self.groups))

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """Points on each axis."""
        if self.algorithm == "winograd":
            axes = zip(self.problem.patterns, self.groups, strict=True)
            return tuple(sum(m + max(taps) for *_, taps in dense_parts(pattern)) for pattern, m in axes)
        return (1, 1, 1) if self.direct else (*self.window[:2], self.window[2] // 2)

    @property
    def points(self) -> int:
        return prod(self.grid)

    @cached_property
    def tiles(self) -> int:
        return self.problem.out[0] * prod(
            map(Stencil.tile_count, self.problem.stencils, self.groups, self.problem.out[2:])
        )

    @cached_property
    def panels(self) -> list[range]:
        return panels(self.vectors, self.vectors.count(self.problem.out[1]), self.form)

    @property
    def source_voxel(self) -> int:
        """The channels of one voxel or point of the source."""
        narrow = self.direct and len(self.problem.parts) == 1
        return self.vectors.padded(*self.problem.parts) * self.vectors.item if narrow else self.part_offsets[-1]

    @cached_property
    def part_offsets(self) -> list[int]:
        """Each part of the source starts a vector. The last offset is the end."""
        return [self.item * first for first in accumulate(map(self.vectors.count, self.problem.parts), initial=0)]

    @property
    def out_voxel(self) -> int:
        return self.vectors.count(self.problem.out[1]) * self.item

    @property
    def fold(self) -> int:
        """Rows of a direct convolution's weights that share a vector, where there are few output channels."""
        room = self.vectors.lanes // self.vectors.padded(self.problem.out[1])
        return max(min(room, self.adjacent), 1) if self.direct else 1

    @property
    def adjacent(self) -> int:
        """The channels that an output reads come in adjacent runs of this many, or a multiple."""
        return 1 if self.problem.depthwise else gcd(*self.problem.parts, self.vectors.lanes)

    @property
    def result_voxel(self) -> int:
        """Of a direct convolution, and also one row of its weights."""
        return self.vectors.padded(self.problem.out[1]) * self.vectors.item if self.fold > 1 else self.out_voxel

    @property
    def item(self) -> int:
        return self.vectors.size * self.width

    @cached_property
    def rows(self) -> tuple[int, int]:
        """One tile at one point: of the source, and of the results or the partner."""
        voxels = (prod(self.window), prod(self.tile)) if self.direct else (1, 1)
        return voxels[0] * self.source_voxel, voxels[1] * self.out_voxel

    @cached_property
    def buffers(self) -> dict[str, tuple[int, int]]:
        """The offset and plane of the source, results and partner in the work area, and its `end`."""
        source, out = (_odd_lines(self.block * row) for row in self.rows)
        value, points = self.problem.value, self.points
        if value and not self.shared and not self.direct:  # Results take the place of the point just used.
            source = max(source, out)
            buffers = {"results": (0, source), "source": (source, source)}
        else:
            buffers = {"results": (0, out), "source": (value * points * out, source)}
        partner = buffers["source"][0] + points * source
        return buffers | {"partner": (partner, out), "end": (partner + self.problem.gradient * points * out, 0)}

    @property
    def weights_plane(self) -> int:
        return _odd_lines(self.problem.channels * self.out_voxel * (prod(self.problem.taps) if self.direct else 1))

    @property
    def weights_bytes(self) -> int:
        return self.points * self.weights_plane

    @property
    def sum_sets(self) -> int:
        """Each thread with blocks of its own has its own sums for the weight gradient."""
        return self.problem.gradient * (1 if self.shared else min(self.threads, -(-self.tiles // self.block)))

    @cached_property
    def scratch(self) -> tuple[int, int]:
        """For each thread: a transform's own, and then one tile on its way to a sink."""
        tile = max(prod(self.tile), prod(self.problem.taps)) * self.out_voxel
        sizes = list(map(max, self.window, self.grid, self.tile, self.problem.taps))
        return (0, 0) if self.direct else (rounded(scratch_bytes(sizes, self.item)), rounded(tile))

    @cached_property
    def areas(self) -> dict[str, int]:
        """The parts of the workspace."""
        return {
            "scratch": self.threads * sum(self.scratch),
            "work": self.buffers["end"][0] * (1 if self.shared else self.threads),
            "weights": self.weights_bytes * (self.problem.value and not self.problem.constant),
            "sums": self.weights_bytes * self.sum_sets,
        }
