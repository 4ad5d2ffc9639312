"""The options of `znn export`, which are the keywords of `export`."""

from typing import Annotated, TypedDict

from ..base.options import Option
from ..base.shared_options import VolumeLike


class PackageOptions(TypedDict, total=False):
    """What a bioimage.io package says beyond the model."""

    author: Annotated[str | None, Option("The package's author.", "NAME")]
    license: Annotated[str | None, Option("The package's licence, such as CC-BY-4.0.", "SPDX")]
    sample: Annotated[VolumeLike | None, Option("An image whose centre is to be the package's test input.", "VOL")]
