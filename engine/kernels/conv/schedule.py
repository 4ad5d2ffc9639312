"""One way to compute one convolution, and the sizes that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd, prod
from typing import NamedTuple

from ..machine import LINE, Vectors
from ..memory import rounded
from .codelets import dense_parts
from .depthwise import run_length
from .microkernels import (
    ComplexDepthwiseMicrokernel,
    ComplexMicrokernel,
    DepthwiseMicrokernel,
    HalfColumnMicrokernel,
    Microkernel,
    NarrowMicrokernel,
    PairedDepthMicrokernel,
    PairedHalfColumnMicrokernel,
    panels,
)
from .stencil import Pattern, Stencil
from .transform import scratch_bytes

ALGORITHMS = ("direct", "winograd", "fft")


@dataclass(frozen=True)
class Problem:
    """The geometry of a convolution and what is wanted of it, whatever the algorithm."""

    stencils: tuple[Stencil, ...]
    parts: tuple[int, ...]  # The channels of each tensor that makes up the input.
    out: tuple[int, ...]  # The n,c,z,y,x shape of the output, and so of its gradient.
    value: bool = True  # Whether to compute the output.
    gradient: bool = False  # Whether to compute the weight gradient.
    constant: bool = False  # Whether the weights are transformed once for all runs.
    depthwise: bool = False  # Whether each output channel reads only its own input channel.

    @property
    def channels(self) -> int:
        """The number of input channels that feed one output channel."""
        return 1 if self.depthwise else sum(self.parts)

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        return tuple(stencil.pattern for stencil in self.stencils)

    @property
    def taps(self) -> tuple[int, ...]:
        """The kernel's size along z, y and x."""
        return tuple(stencil.taps for stencil in self.stencils)

    @property
    def flops(self) -> float:
        """The floating-point operations that a direct convolution would take."""
        each = prod(pattern.taps / len(pattern.phases) for pattern in self.patterns)
        return 2 * each * self.channels * prod(self.out) * (self.value + self.gradient)


class WorkBuffer(NamedTuple):
    """The place in the work area of a block's tiles of one tensor."""

    offset: int  # In bytes from the start of the work area.
    plane: int  # Bytes from point to point.


def _odd_lines(size: int) -> int:
    """Round a size up to an odd number of cache lines, so that planes this far apart fall in different sets."""
    return (rounded(size) // LINE | 1) * LINE


@dataclass(frozen=True)
class Schedule:
    """An algorithm, tile size and block size for a problem, with the memory layout that follows from them."""

    problem: Problem
    vectors: Vectors
    threads: int
    algorithm: str
    tile_size: tuple[int, ...]  # Along z, y and x, in periods of the `Pattern`: in outputs, unless it has phases.
    block: int = 1  # The number of tiles that are multiplied together.
    shared: bool = False  # Whether all threads work on one block, rather than each on its own.

    def __str__(self) -> str:
        sizes = self.input_tile if self.algorithm == "fft" else self.output_tile
        return self.algorithm if self.direct else f"{self.algorithm} {'×'.join(map(str, sizes))}"

    @property
    def direct(self) -> bool:
        return self.algorithm == "direct"

    @property
    def in_place(self) -> bool:
        """Whether an input tile that lies wholly within its tensor is read there, and not copied."""
        return self.direct and len(self.problem.parts) == 1 and not self.problem.gradient

    @property
    def untiled(self) -> bool:
        """Whether the producer in `depthwise` does the work, in place of the pipeline."""
        p, dense = self.problem, all(stencil.stride == 1 for stencil in self.problem.stencils)
        return self.direct and p.depthwise and not p.gradient and dense and run_length(self.vectors, p.taps[2]) > 0

    @property
    def width(self) -> int:
        """The number of real numbers in a transformed value: 2 for FFT, and otherwise 1."""
        return self.microkernel.width

    @property
    def microkernel(self) -> type[Microkernel]:
        """The general class of microkernel for this algorithm."""
        if self.algorithm == "fft":
            return ComplexDepthwiseMicrokernel if self.problem.depthwise else ComplexMicrokernel
        return DepthwiseMicrokernel if self.problem.depthwise else Microkernel

    def value_microkernel(self, panel: range) -> Microkernel:
        """Choose the microkernel for one panel's product with the weights.

        Some load a pair of numbers as one, and so suit only float32.
        """
        if self.fold > 1:
            return NarrowMicrokernel(1, self.fold)
        pairs = self.microkernel is Microkernel and self.adjacent > 1 and self.vectors.item == 4
        half = panel.stop * self.vectors.lanes - self.problem.out[1] >= self.vectors.lanes // 2
        if pairs and len(panel) == 1:
            return PairedDepthMicrokernel(1, min(self.adjacent, 8))
        if pairs and half:
            kind = PairedHalfColumnMicrokernel if len(panel) == 2 else HalfColumnMicrokernel
            return kind(len(panel), min(self.adjacent, 4))
        return self.microkernel(len(panel), min(self.adjacent, 4))

    @cached_property
    def input_tile(self) -> tuple[int, ...]:
        """The z,y,x size of the input that one tile reads, in voxels."""
        return tuple(map(Pattern.inputs, self.problem.patterns, self.tile_size))

    @cached_property
    def output_tile(self) -> tuple[int, ...]:
        """The z,y,x size of the output that one tile writes, in voxels."""
        return tuple(map(Pattern.outputs, self.problem.patterns, self.tile_size))

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """The number of points of a transformed tile along z, y and x."""
        if self.algorithm == "winograd":
            axes = zip(self.problem.patterns, self.tile_size, strict=True)
            return tuple(sum(m + max(taps) for *_, taps in dense_parts(pattern)) for pattern, m in axes)
        return (1, 1, 1) if self.direct else (*self.input_tile[:2], self.input_tile[2] // 2)

    @property
    def points(self) -> int:
        """The number of points of a transformed tile, each of which has a matrix product of its own."""
        return prod(self.grid)

    @cached_property
    def tiles(self) -> int:
        """The number of tiles, over the whole batch."""
        return self.problem.out[0] * prod(
            map(Stencil.tile_count, self.problem.stencils, self.tile_size, self.problem.out[2:])
        )

    @cached_property
    def panels(self) -> list[range]:
        """The vectors of output channels that each call of a microkernel takes."""
        return panels(self.vectors, self.vectors.count(self.problem.out[1]), self.microkernel)

    @property
    def input_voxel(self) -> int:
        """The bytes that the input channels of one voxel or point take in the work area."""
        narrow = self.direct and len(self.problem.parts) == 1
        return self.vectors.padded(*self.problem.parts) * self.vectors.item if narrow else self.part_offsets[-1]

    @cached_property
    def part_offsets(self) -> list[int]:
        """The byte offset of each part of the input within a point, and then of the end. Each starts a vector."""
        return [self.item * first for first in accumulate(map(self.vectors.count, self.problem.parts), initial=0)]

    @property
    def output_voxel(self) -> int:
        """The bytes that the output channels of one voxel or point take, in whole vectors."""
        return self.vectors.count(self.problem.out[1]) * self.item

    @cached_property
    def fold(self) -> int:
        """The number of rows of a direct convolution's weights that share a vector, if it has few output channels."""
        room = self.vectors.lanes // self.vectors.padded(self.problem.out[1])
        return max(min(room, self.adjacent), 1) if self.direct else 1

    @property
    def adjacent(self) -> int:
        """The length of the runs of adjacent numbers into which the channels that an output reads divide."""
        return 1 if self.problem.depthwise else gcd(*self.problem.parts, self.vectors.lanes)

    @property
    def result_voxel(self) -> int:
        """The bytes in one voxel of a direct convolution's results, and in one row of its weights."""
        return self.vectors.padded(self.problem.out[1]) * self.vectors.item if self.fold > 1 else self.output_voxel

    @property
    def item(self) -> int:
        """The bytes in one vector of transformed values, with its imaginary part if it has one."""
        return self.vectors.size * self.width

    @cached_property
    def input_row(self) -> int:
        """The bytes that one tile of the input takes at one point."""
        return (prod(self.input_tile) if self.direct else 1) * self.input_voxel

    @cached_property
    def output_row(self) -> int:
        """The bytes that one tile of the results, or of the output gradient, takes at one point."""
        return (prod(self.output_tile) if self.direct else 1) * self.output_voxel

    @cached_property
    def buffers(self) -> dict[str, WorkBuffer]:
        """The buffers of the work area, in order: the `results`, the `input` and the `output_gradient`."""
        source, out = _odd_lines(self.block * self.input_row), _odd_lines(self.block * self.output_row)
        if self.problem.value and not self.shared and not self.direct:  # Results take the place of the point just used.
            start = results = source = max(source, out)
        else:
            start, results = self.problem.value * self.points * out, out
        return {
            "results": WorkBuffer(0, results),
            "input": WorkBuffer(start, source),
            "output_gradient": WorkBuffer(start + self.points * source, out),
        }

    @property
    def work_bytes(self) -> int:
        """The size of one work area, in bytes."""
        last = self.buffers["output_gradient"]
        return last.offset + self.problem.gradient * self.points * last.plane

    @property
    def weights_plane(self) -> int:
        """The bytes from point to point in the packed weights, and in their gradient's sums."""
        return _odd_lines(self.problem.channels * self.output_voxel * (prod(self.problem.taps) if self.direct else 1))

    @property
    def weights_bytes(self) -> int:
        """The size in bytes of the packed weights, and of one set of their gradient's sums."""
        return self.points * self.weights_plane

    @property
    def sum_sets(self) -> int:
        """The number of sets of partial sums of the weight gradient: one for each thread with blocks of its own."""
        return self.problem.gradient * (1 if self.shared else min(self.threads, -(-self.tiles // self.block)))

    @cached_property
    def transform_bytes(self) -> int:
        """The scratch memory that one thread's transforms need, in bytes."""
        sizes = list(map(max, self.input_tile, self.grid, self.output_tile, self.problem.taps))
        return 0 if self.direct else rounded(scratch_bytes(sizes, self.item))

    @property
    def scratch_bytes(self) -> int:
        """One thread's scratch memory, in bytes: that of the transforms, and then one tile bound for an epilogue."""
        tile = max(prod(self.output_tile), prod(self.problem.taps)) * self.output_voxel
        return 0 if self.direct else self.transform_bytes + rounded(tile)

    @cached_property
    def areas(self) -> dict[str, int]:
        """The size in bytes of each part of the workspace, in order."""
        return {
            "scratch": self.threads * self.scratch_bytes,
            "work": self.work_bytes * (1 if self.shared else self.threads),
            "weights": self.weights_bytes * (self.problem.value and not self.problem.constant),
            "sums": self.weights_bytes * self.sum_sets,
        }
