"""The settings under which a graph runs."""

from dataclasses import dataclass

from ..base.limits import available_cores
from ..errors import InputError, suggest
from ..kernels.conv.schedule import ALGORITHMS
from ..kernels.machine import Vectors, host_vector_bytes


@dataclass(frozen=True)
class Settings:
    """The element type, threads and algorithm with which a graph runs. Construction validates them."""

    dtype: str = "float32"
    threads: int | None = None  # None is every core that the process was given.
    algorithm: str | None = None  # None is the fastest for each convolution.
    profile: bool = False
    vector_bytes: int | None = None  # None is this CPU's. LLVM emulates the others.
    unsliced: int = 400 << 20  # Bytes of tensors, beyond which a plan runs a few planes at a time.
    precise: bool = False  # Whether to forgo the largest Winograd tiles, which are the fastest but round the most.

    def __post_init__(self) -> None:
        for value, known in ((self.dtype, ("float32", "float64")), (self.algorithm, ALGORITHMS)):
            if value is not None and value not in known:
                raise InputError(f"Unknown setting '{value}'. {suggest(str(value), known)}")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"The number of threads must be at least 1, not {self.threads}.")

    @property
    def vectors(self) -> Vectors:
        """The element type and vector width that kernels are generated for."""
        return Vectors(self.dtype, self.vector_bytes or host_vector_bytes())

    @property
    def cores(self) -> int:
        """The number of threads to run on."""
        return self.threads or available_cores()
