"""A package's pre- and post-processing, translated to a model's steps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from ....errors import InputError
from ... import steps as S
from ...steps.arithmetic import Percent, Pooled, Values
from ...steps.base import Finite
from .description import Processing, TensorEntry, ValueType, first_fault

EPS = 1e-6  # The default `eps` of every step.
_KNOWN = (
    "binarize", "clip", "ensure_dtype", "fixed_zero_mean_unit_variance", "scale_linear", "scale_mean_variance",
    "scale_range", "sigmoid", "softmax", "zero_mean_unit_variance",
)  # fmt: skip
_Numbers = Annotated[Values, BeforeValidator(lambda x: x[0] if isinstance(x, list) and len(x) == 1 else x)]


class _Arguments(BaseModel, extra="forbid"):
    """The `kwargs` of all steps. One that was passed over could change the result."""

    axes: str | list[str] | None = None
    axis: str | None = None
    mode: Literal["fixed", "per_dataset", "per_sample"] | None = None
    reference_tensor: str | None = None
    eps: Annotated[Finite, Field(ge=0)] = EPS
    mean: _Numbers | None = None
    std: _Numbers | None = None
    gain: _Numbers = 1.0
    offset: _Numbers = 0.0
    threshold: _Numbers | None = None
    min: float | None = None
    max: float | None = None
    min_percentile: Percent | None = None
    max_percentile: Percent | None = None
    dtype: ValueType | None = None


@dataclass(frozen=True)
class TensorSteps:
    """Translates the processing of one tensor.

    The format says that each step measures the values that reach it. But bioimageio.core, which makes most packages'
    test outputs, measures an input before any step, ignores the `eps` of a step that measures, and casts an output of
    format 0.4 before its steps. `as_core` does the same.
    """

    tensor: TensorEntry
    channels: range  # Those of the model's input or output that hold the tensor.
    inputs: Mapping[str, range]  # The channels of each input, by its id.
    is_input: bool
    is_old: bool  # Whether the format is 0.4.
    turn: Mapping[str, str]  # For each of the tensor's letters, that of the volume which the steps see.
    as_core: bool

    def steps(self) -> list[S.ArithmeticStep]:
        """Return the steps, with the casts that the tensor's type implies."""
        listed, implied = (
            list(self.tensor.processing),
            Processing(id="ensure_dtype", kwargs={"dtype": self.tensor.dtype}),
        )
        place = 0 if self.is_input or (self.is_old and self.as_core) else len(listed)
        if not (listed and listed[-bool(place)].id == "ensure_dtype"):
            listed.insert(place, implied)
        steps: list[S.ArithmeticStep] = []
        for each in listed:
            try:
                steps += self._translated(each, steps)
            except ValueError as error:
                cause = first_fault(error) if isinstance(error, ValidationError) else error
                raise InputError(
                    f"znn cannot reproduce the step {each.id!r} of {self.tensor.id!r}: {cause}. Run the package with "
                    "bioimageio.core, or remove that step from its description to get the values that reach it."
                ) from None
        return steps

    def _translated(self, step: Processing, earlier: list[S.ArithmeticStep]) -> list[S.ArithmeticStep]:
        if step.id not in _KNOWN:
            raise ValueError("it is a program of its own, and not arithmetic")
        given = _Arguments.model_validate(step.kwargs or {})
        if any(isinstance(value, tuple) for value in vars(given).values()):
            self._check_along_channels(given)
        match step.id:
            case "sigmoid":
                return [S.Sigmoid()]
            case "softmax" if self._letter(given.axis or "channel") == "c":
                return [S.Softmax()]
            case "scale_linear":
                return [S.Scale(gain=given.gain, offset=given.offset)]
            case "binarize" if given.threshold is not None:
                return [S.Binarize(threshold=given.threshold)]
            case "ensure_dtype" if given.dtype:
                if given.dtype in ("float32", "float64") or (earlier and isinstance(earlier[-1], S.Binarize)):
                    return []
                return [S.Cast(dtype=cast(Any, given.dtype), strict=self.is_input and not earlier)]
            case "clip":
                return self._clip(given, earlier)
            case "zero_mean_unit_variance" | "fixed_zero_mean_unit_variance" if given.mean is not None:
                if given.std is not None:
                    return [S.Standardize(mean=given.mean, std=given.std, eps=EPS if self.as_core else given.eps)]
            case "zero_mean_unit_variance" if not self.is_old or given.mode in ("per_sample", "per_dataset"):
                return [self._measuring(S.Standardize, S.StandardizeByInput, given, earlier, eps=self._eps(given))]
            case "scale_range":
                high = 100 if given.max_percentile is None else given.max_percentile
                settings = {"low_percentile": given.min_percentile or 0, "high_percentile": high}
                return [
                    self._measuring(S.ScaleRange, S.ScaleRangeByInput, given, earlier, eps=self._eps(given), **settings)
                ]
            case "scale_mean_variance" if given.reference_tensor:
                own = S.Standardize(over=self._pooled(given), eps=given.eps)
                return [own, self._measuring(S.ScaleToInput, S.ScaleToInput, given, earlier, eps=given.eps)]
        raise ValueError("it lacks an argument, or runs along another axis than the channels")

    def _clip(self, given: _Arguments, earlier: list[S.ArithmeticStep]) -> list[S.ArithmeticStep]:
        steps: list[S.ArithmeticStep] = []
        if (given.min_percentile, given.max_percentile) != (None, None):
            is_linear = given.axes is None or "n" in map(self._letter, given.axes)
            ends = {"low_percentile": given.min_percentile, "high_percentile": given.max_percentile}
            kinds, method = (S.ClipPercentiles, S.ClipPercentilesByInput), "linear" if is_linear else "inverted_cdf"
            steps.append(self._measuring(*kinds, given, earlier, method=method, **ends))
        low, high = (end if end is not None and abs(end) < 1e38 else None for end in (given.min, given.max))
        return steps if (low, high) == (None, None) else [*steps, S.Clip(low=low, high=high)]

    def _eps(self, given: _Arguments) -> float:
        return EPS if self.as_core else given.eps

    def _measuring(
        self, own: Any, by_input: Any, given: _Arguments, earlier: list[S.ArithmeticStep], **settings: Any
    ) -> S.ArithmeticStep:
        """Make a step of the class `own`, or of `by_input` if it does not measure the values that reach it."""
        over, reference = self._pooled(given), given.reference_tensor
        if self.is_input and reference in (None, self.tensor.id):
            reference = self.tensor.id if earlier and (self.as_core or reference) else None
        if reference is None:
            return own(over=over, **settings)
        if reference not in self.inputs:
            raise ValueError(f"its reference_tensor {reference[:40]!r} is no input")
        channels = self.inputs[reference]
        if "c" not in over and len(channels) not in (1, len(self.channels)):
            raise ValueError("its reference_tensor has another number of channels")
        if "z" not in over and self.turn.get("z", "z") != "z":
            raise ValueError("it measures sections of an input whose axes are in another order")
        return by_input(over=over, input_first=channels.start, input_count=len(channels), **settings)

    def _pooled(self, given: _Arguments) -> Pooled:
        """Return the axes that a statistic spans. The sections of a stack are the batch of a 2D model."""
        if given.axes is None:
            letters = set(self.tensor.axes) - set("n" if self.is_old else "") | {"c"}
        else:
            letters = set(map(self._letter, given.axes))
        letters |= {"n"} if given.mode == "per_dataset" else set()
        seen = {self.turn.get(letter, letter) for letter in letters}
        if "z" not in self.tensor.axes and "n" in letters:
            seen.add("z")
        if not seen >= {"y", "x"}:
            raise ValueError("its statistics do not span whole sections")
        return cast(Pooled, "".join(letter for letter in "czyx" if letter in seen))

    def _letter(self, axis: str) -> str:
        """Return the letter of an axis that a step names. The batch may be named where there is none."""
        letters = {"b": "n", "batch": "n"} | dict(zip(self.tensor.axis_ids, self.tensor.axes, strict=True))
        if axis not in letters:
            raise ValueError(f"the tensor has no axis {axis[:40]!r}")
        return letters[axis]

    def _check_along_channels(self, given: _Arguments) -> None:
        """Refuse a list of values that runs along another axis. In format 0.4 that is the one not among `axes`."""
        if given.axis:
            along = {self._letter(given.axis)}
        else:
            along = set(self.tensor.axes) - {"n", *map(self._letter, given.axes)} if given.axes else {"c"}
        if "c" not in along:
            raise ValueError("its list of values runs along another axis than the channels")


def joined(tensors: list[TensorSteps]) -> tuple[S.ArithmeticStep, ...]:
    """Return the steps of all the inputs, or of all the outputs, each confined to its tensor's channels."""
    lists = [each.steps() for each in tensors]
    if len(lists) == 1 or all(steps == [S.Sigmoid()] for steps in lists):
        return tuple(lists[0])
    pairs = zip(tensors, lists, strict=True)
    return tuple(replace(step, channels=tuple(each.channels)) for each, steps in pairs for step in steps)
