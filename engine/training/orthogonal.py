"""Muon's orthogonalisation, which evens out the singular values of each convolution's update.

A few directions dominate the gradient of a convolution's weights, and plain descent learns the others late. Here the
weights are a matrix M, with a column for each output channel. The update becomes about M (MᵀM)^(-1/2).
"""

from collections.abc import Iterable

import numpy as np
from threadpoolctl import ThreadpoolController

from ..base.pool import run_in_threads

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
"""An iteration takes each singular value s to a s + b s³ + c s⁵, with these a, b and c (Jordan et al. 2024)."""
ITERATIONS = 3
"""These raise small singular values 40-fold. Five iterations train no better."""
SIZE = 0.2
"""The root mean square of an update. It is about AdamW's, so that a learning rate means the same for both."""
NARROWEST = 8
"""Weights with fewer input or output channels, as in the first and last layers, are not orthogonalised."""


class Orthogonaliser:
    """Orthogonalises, in place, those of some tensors that are wide enough. Their axes are input, output, z, y, x."""

    def __init__(self, tensors: Iterable[np.ndarray], threads: int) -> None:
        wide = [tensor for tensor in tensors if min(tensor.shape[:2]) >= NARROWEST]
        self._calls = [(np.moveaxis(tensor, 1, -1),) for tensor in sorted(wide, key=np.size, reverse=True)]
        self._threads, self._libraries = threads, ThreadpoolController()

    def __call__(self) -> None:
        with self._libraries.limit(limits=1):  # BLAS's own threads would spin on the cores that the kernels need.
            run_in_threads(_orthogonalise, self._calls, self._threads)


def _orthogonalise(update: np.ndarray) -> None:
    """Orthogonalise an update whose last axis is the output channel, by iterating on its small Gram matrix."""
    matrix = update.reshape(-1, update.shape[-1])
    gram = matrix.T @ matrix
    if not np.finfo(gram.dtype).eps < (bound := np.linalg.norm(gram)) < np.inf:  # No gradient reaches this layer.
        return
    gram /= bound
    (a, b, c), identity = NEWTON_SCHULZ, np.eye(len(gram), dtype=gram.dtype)
    whitening = identity
    for _ in range(ITERATIONS):
        factor = a * identity + b * gram + c * (gram @ gram)
        whitening, gram = whitening @ factor, factor @ gram @ factor
    whitening *= SIZE * np.sqrt(matrix.size / (bound * gram.trace()))
    update[...] = (matrix @ whitening).reshape(update.shape)
