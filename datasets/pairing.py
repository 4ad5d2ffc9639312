"""Which label and mask belong to which image."""

import os
from pathlib import Path
from typing import Any

from ..engine.errors import InputError
from .series import Partner, series_files
from .stores.url import is_url, public


def locate(source: Any, folder: Path) -> Any:
    """Return an address, or a list or table of them, made absolute from `folder`. A URL loses its secret.

    Anything else is left as it is.
    """
    if isinstance(source, dict):
        return {name: locate(item, folder) for name, item in source.items()}
    if isinstance(source, list | tuple):
        return [locate(item, folder) for item in source]
    if not isinstance(source, str | Path):
        return source
    if is_url(source):
        return public(str(source))
    parts = Path(folder, os.path.expanduser(source)).absolute().parts
    last = max((place for place, part in enumerate(parts) if part == ".."), default=0)
    path = Path(*parts[: last + 1]).resolve().joinpath(*parts[last + 1 :])  # `link/..` is the target's parent.
    return path.as_posix()  # Windows takes slashes too, and a dataset's name needs them.


def pair(images: Any, labels: Any, masks: Any, offsets: Any, axes: str | None = None) -> list[dict[str, Any]]:
    """Return a table for each labelled volume.

    Repeats pair by their order, patterns by the text that `*` matched, and folders of pictures by their names.
    """
    if isinstance(offsets, list | tuple) and offsets and isinstance(offsets[0], int):
        offsets = [offsets]
    given = {"image": images, "label": labels, "mask": masks, "offset": offsets}
    columns = {key: each if isinstance(each, list) else [each] for key, each in given.items() if each is not None}
    count = len(columns.get("image", ()))
    if not count or "label" not in columns:
        raise InputError("Images and labels come in pairs. Give both --image and --label.")
    for key, column in columns.items():
        if len(column) != count:
            raise InputError(f"There are {count} images but {len(column)} {key}s. Give one {key} for each image.")
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [table for row in rows for table in _matched(row, axes)]


def _matched(row: dict[str, Any], axes: str | None) -> list[dict[str, Any]]:
    """Return a table for each of the files that a row's patterns or folders of pictures stand for."""
    patterns = [key for key, source in row.items() if isinstance(source, str) and "*" in source]
    if not isinstance(row["image"], str) and not patterns:
        return [row]
    partners = {"label": Partner(row["label"]), "mask": Partner(row.get("mask"), may_be_shared=True)}
    files = series_files(row["image"], partners, axes) if isinstance(row["image"], str) else []
    if patterns and not (files and files[0].name):
        raise InputError(
            f"Only the {' and '.join(patterns)} has a '*'. Give patterns for both image and label, or for a stack of "
            "sections its folder."
        )
    if not files[0].name:
        return [row]
    if "label" in patterns and len(labels := series_files(row["label"], {})) > len(files):
        paired = {file.partners["label"].source for file in files}
        orphan = next(label.source for label in labels if label.source not in paired)
        raise InputError(f"{orphan} has no image among {row['image']}. Add it, or narrow the patterns.")
    return [
        row | {"image": file.source} | {key: partner.source for key, partner in file.partners.items() if key in row}
        for file in sorted(files, key=lambda file: file.text)
    ]
