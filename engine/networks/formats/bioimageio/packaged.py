"""A model in the terms that a package has: its rule for intensities as steps, and those steps as processing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....errors import InputError
from ... import steps as S
from ...model import Model
from ...sliding import densified
from .brightness import with_brightness

_Z_SCORE = (S.Standardize(eps=1e-6),)
_RULES: dict[str, tuple[S.Step, ...]] = {
    "none": (),
    "structure": _Z_SCORE,
    "content": _Z_SCORE,
    "standard": _Z_SCORE,
    "section": (S.Standardize(over="yx", eps=1e-6),),
    "unit": (S.ScaleRange(eps=1e-6),),
    "symmetric": (S.ScaleRange(eps=1e-6), S.Scale(gain=2.0, offset=-1.0)),
    "percentile": (S.ScaleRange(low_percentile=1, high_percentile=99.8, eps=1e-6),),
}
_AS_ONNX = "Export it as .onnx instead."


def is_flat(model: Model) -> bool:
    """Tell whether a model takes each section by itself, so that its package is 2D."""
    network = model.network
    by_section = not network.patch_statistics or (model.patch or (0,))[0] == 1
    return by_section and (network.geometry.fov[0], network.geometry.stride[0]) == (1, 1)


def packaged(model: Model) -> Model:
    """Return the model that a package can hold. It has steps in place of its rule for intensities."""
    if model.normalize is None and not model.before:
        raise InputError(f"The model does not say how its images were normalised, which a package must. {_AS_ONNX}")
    network = model.network if model.fixed_size or model.window else densified(model.network)
    for fault, cause in (
        (network.recurrent, "is recurrent, so it cannot run in tiles"),
        (not network.geometry.dense, "gives another resolution than it takes"),
        (len(network.inputs) > 1 or len(network.outputs) > 1, "has several inputs or outputs"),
        (model.folds or model.previous, "has several folds or stages"),
        (network.patch_statistics and not model.patch, "takes statistics over patches whose size it does not record"),
    ):
        if fault:
            raise InputError(f"The model {cause}, and znn cannot write that as a package. {_AS_ONNX}")
    model = replace(model, network=network)
    if model.normalize == "structure" and "source" in (model.intensities or ()):
        model = replace(model, network=with_brightness(model), normalize="none")
    before = (*_rule_as_steps(model.normalize or "none"), *model.before)
    if is_flat(model):
        before = tuple(_by_section(step) for step in before)
    after = tuple(step for step in model.after if not isinstance(step, S.ToLabels))
    return replace(model, normalize=None, intensities=None, before=before, after=after, window=None, details={})


def processing_of(steps: Sequence[S.Step], space: str) -> list[dict[str, Any]]:
    """Return the description of some steps, for a tensor with these spatial axes."""
    return [_described(step, space) for step in steps]


def _rule_as_steps(rule: str) -> tuple[S.Step, ...]:
    words = rule.replace(" ", "").split(",")
    if len(set(words)) == 1 and words[0] in _RULES:
        return _RULES[words[0]]
    try:
        mean, std = np.array(words, float).reshape(-1, 2).T
    except ValueError:
        raise InputError(f"A package has one rule for all channels, and the model's is '{rule}'. {_AS_ONNX}") from None
    gain, offset = (tuple(each.tolist()) if len(each) > 1 else each.item() for each in (1 / std, -mean / std))
    return () if (std == 1).all() and not mean.any() else (S.Scale(gain=gain, offset=offset),)


def _by_section(step: S.Step) -> S.Step:
    """Return a step that measures each section by itself, as other programs hand a 2D model one at a time."""
    over = getattr(step, "over", None)
    return replace(step, over=over.replace("z", "")) if over else step  # type: ignore[call-arg]


def _described(step: S.Step, space: str) -> dict[str, Any]:
    def entry(name: str, **kwargs: Any) -> dict[str, Any]:
        if lists := {key: list(value) for key, value in kwargs.items() if isinstance(value, tuple)}:
            kwargs |= lists | {"axis": "channel"}
        return {"id": name, "kwargs": {key: value for key, value in kwargs.items() if value is not None}}

    axes = ["channel" if axis == "c" else axis for axis in getattr(step, "over", "") if axis in f"c{space}"]
    eps = getattr(step, "eps", None) or None
    match step.type if isinstance(step, S.ArithmeticStep) and not step.channels else None, step:
        case "sigmoid" | "softmax", _:
            return {"id": step.type}
        case "scale", S.Scale():
            return entry("scale_linear", gain=step.gain, offset=step.offset)
        case "clip", S.Clip() if not isinstance(step.low, tuple) and not isinstance(step.high, tuple):
            return entry("clip", min=step.low, max=step.high)
        case "standardize", S.Standardize(masked=False, mean=None, std=None):
            return entry("zero_mean_unit_variance", axes=axes, eps=eps)
        case "standardize", S.Standardize(masked=False) if None not in (step.mean, step.std):
            return entry("fixed_zero_mean_unit_variance", mean=step.mean, std=step.std)
        case "scale_range", S.ScaleRange():
            ends = {"min_percentile": step.low_percentile, "max_percentile": step.high_percentile}
            return entry("scale_range", axes=axes, eps=eps, **ends)
    raise InputError(f"znn cannot write the model's step '{step.type}' into a package. {_AS_ONNX}")
