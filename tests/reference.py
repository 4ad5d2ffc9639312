"""Plain float64 twins of the kernels."""

import numpy as np


def _windows(shape, taps, stride, dilation):
    for tap in np.ndindex(*taps):
        axes = zip(tap, shape, stride, dilation, strict=True)
        yield tap, (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes))


def conv(x, w, stride=(1, 1, 1), dilation=(1, 1, 1), padding=((0, 0),) * 3):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *padding])
    shape = [
        (n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(x.shape[2:], w.shape[2:], stride, dilation, strict=True)
    ]
    windows = _windows(shape, w.shape[2:], stride, dilation)
    return sum(np.einsum("nczyx,ck->nkzyx", x[window], w[:, :, *tap], optimize=True) for tap, window in windows)


def conv_gradients(x, w, dy, stride=(1, 1, 1), dilation=(1, 1, 1), padding=((0, 0),) * 3):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *padding])
    dx, dw, dy = np.zeros(padded.shape), np.zeros(w.shape), dy.astype(float)
    for tap, window in _windows(dy.shape[2:], w.shape[2:], stride, dilation):
        dx[window] += np.einsum("nkzyx,ck->nczyx", dy, w[:, :, *tap], optimize=True)
        dw[:, :, *tap] = np.einsum("nczyx,nkzyx->ck", padded[window], dy, optimize=True)
    return dx[..., *(slice(before, before + n) for (before, _), n in zip(padding, x.shape[2:], strict=True))], dw


def run(outputs, feeds, settings=None, regions=None):
    """Run a graph in memory that is full of NaN, so that a voxel that no kernel writes cannot pass."""
    from znn.engine.runtime.program import Program

    plan = Program(outputs, settings).plan(regions)
    ready = plan.prepare()
    ready.arena[:] = ready.scratch[:] = 255
    return plan.run(feeds)


def assert_close(got, want, tolerance=2e-5):
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= tolerance * np.abs(want).max()
