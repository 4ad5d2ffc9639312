"""What all steps share: a name in the registry, and their form in a model file."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field, TypeAdapter

from ...errors import InputError

Finite = Annotated[float, Field(allow_inf_nan=False)]
Axis = Annotated[int, Field(ge=0, le=2)]  # 0 is z, 1 is y and 2 is x.
STEPS: dict[str, type["Step"]] = {}


@dataclass(frozen=True, kw_only=True)
class Step:
    """One thing that is done to a volume before the network sees it, or to the network's output."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012 (A setting that was passed over would change the result.)
    type: ClassVar[str]  # Its name in a model file.
    places: ClassVar[tuple[str, ...]] = ("before", "after")  # The lists of a model in which it may stand.

    def __init_subclass__(cls) -> None:
        if "type" in vars(cls):
            STEPS[cls.type] = cls

    def channels_after(self, channels: int) -> int:
        """Return the number of channels that it makes of so many. Raise ValueError if it does not suit them."""
        return channels

    def describe(self) -> dict[str, Any]:
        """Return its type and every setting, as plain data for `restore`."""
        return {"type": self.type, **asdict(self)}

    @staticmethod
    def restore(description: Mapping[str, Any]) -> "Step":
        """Make a step from the result of `describe`. A wrong setting raises pydantic's ValidationError."""
        settings = dict(description)
        if (kind := str(settings.pop("type", None))) not in STEPS:
            raise InputError(f"It has a step '{kind[:40]}', which this znn does not know. Upgrade znn.")
        return TypeAdapter(STEPS[kind]).validate_python(settings)
