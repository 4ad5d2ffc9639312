"""The settings of one training run, merged from a TOML file and keywords. `options.py` declares them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tomli_w

from ...datasets.pairing import locate, pair
from ...datasets.stores.url import refuse_url
from ...datasets.voxel_size import has_unit, in_nanometres
from ..base.memory import parse_size
from ..base.options import option_of, parse_value
from ..errors import InputError, suggest
from ..networks.formats.textfile import read_toml
from ..networks.loading import DEFAULT, preset_name
from .options import LabelledVolume, TrainOptions

MAX_BYTES = 4 << 20
HOLDOUT = 0.1
_RAW_BYTES = {0xDC00 + byte: 0xEF00 + byte for byte in range(0x80, 0x100)}
"""TOML cannot hold the bytes of a file name that is not UTF-8, so characters for private use stand for them."""
_GROUPS = {
    "volumes": ("image", "label", "mask", "label_offset"),
    "validation": ("val_image", "val_label", "val_mask", "val_label_offset"),
}
_RIVALS = {"minutes": "steps", "steps": "minutes", "patch": "output_patch", "output_patch": "patch"}
DEFAULTS = {
    name: option_of(kind).default
    for name, kind in TrainOptions.__annotations__.items()
    if not any(name in shorthands for shorthands in _GROUPS.values())
} | {"net": DEFAULT}


class _Table(SimpleNamespace):
    def as_table(self, keys: Iterable[str] | None = None) -> dict[str, Any]:
        """Return all settings or some, as plain data. An array or other object stands as the name of its type."""
        return _plain({key: getattr(self, key) for key in keys or vars(self)})


class Labelled(_Table):
    """One image with its labels. Its attributes are the fields of `LabelledVolume`."""


class Config(_Table):
    """The settings of a run. Its attributes are the fields of `TrainOptions`, with all volumes in their two tables."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**DEFAULTS | settings)

    def replace(self, **changes: Any) -> "Config":
        """Return a copy with some settings changed. They are not checked: `updated` is for what a user gave."""
        return Config(**vars(self) | changes)

    def updated(self, given: Mapping[str, Any]) -> "Config":
        """Return a copy with these settings, parsed and checked. A column of volumes alone keeps the other columns."""
        settings = _parsed(TrainOptions, given)
        for group, keys in _GROUPS.items():
            if settings.keys() & set(keys):
                if group in settings:
                    raise InputError(
                        f"Volumes are given both as [[{group}]] and as {', '.join(keys[:3])}. Use one form."
                    )
                rows = [] if keys[0] in settings else [vars(each).values() for each in getattr(self, group)]
                columns = dict(zip(keys, map(list, zip(*rows, strict=True)), strict=False))
                images, labels, masks, offsets = (settings.pop(key, columns.get(key)) for key in keys)
                settings[group] = pair(images, labels, masks, offsets, settings.get("axes"))
            if group in settings:
                settings[group] = tuple(map(_labelled, settings[group]))
        if sides := settings.get("voxel_size"):
            settings["voxel_size"] = _voxel_size(sides)
        config = self.replace(**settings)
        config._refuse_conflicts()
        return config

    def with_volumes(self, given: Mapping[str, Any]) -> "Config":
        """Return a copy with other volumes, given as the keywords of `LabelOptions`."""
        return self.updated(_anchor(dict(given), Path(), None))

    def as_toml(self) -> str:
        """Return the text of a config file that `make_config` reads back as these settings."""
        return tomli_w.dumps(self.as_table()).translate(_RAW_BYTES)

    def refuse_idle(self) -> None:
        """Refuse settings that would have no effect. A run that began with one may still resume."""
        if self.schedule != "step" and self.anneal_every != DEFAULTS["anneal_every"]:
            raise InputError("anneal_every belongs to schedule = 'step'. Set that too, or leave it out.")

    def _refuse_conflicts(self) -> None:
        if not self.volumes:
            raise InputError("There is nothing to train on. Give --image and --label.")
        for first, second in _RIVALS.items():
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"Give either {first} or {second}, not both.")
        if self.schedule != "step" and self.anneal_factor != 1:
            raise InputError("anneal_factor belongs to schedule = 'step'. Set that too, or leave it out.")
        if self.validation and self.holdout not in (None, 0, HOLDOUT):
            raise InputError("Give either validation volumes or a share to hold out, not both.")
        if self.optimizer != "sgd" and self.momentum == 1:
            raise InputError("Muon and AdamW need a momentum below 1. Lower it, or leave it out.")
        if self.loss == ():
            raise InputError("loss is empty. Name a loss, or leave it out.")
        if self.memory is not None:
            parse_size(self.memory)


def make_config(file: str | os.PathLike[str] | None = None, **given: Any) -> Config:
    """Merge the settings of a TOML file with keywords, which win. A keyword that is None is not given."""
    given = {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in given.items() if x is not None}
    settings = _read(Path(file)) if file else {}
    for key in given:
        settings.pop(_RIVALS.get(key, key), None)
    for group, keys in _GROUPS.items():
        if keys[0] in given:
            settings.pop(group, None)
    folder = Path(file or ".").parent
    out = locate(given["out"], Path()) if "out" in given else locate(settings.get("out"), folder)
    return Config().updated(_anchor(settings, folder, out) | _anchor(given, Path(), out))


def _parsed(declaration: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    kinds = declaration.__annotations__
    if unknown := [key for key in given if key not in kinds]:
        raise InputError(f"There is no setting '{unknown[0]}'. {suggest(unknown[0], kinds)}")
    return {key: parse_value(key, kinds[key], value) for key, value in given.items() if value is not None}


def _labelled(table: Mapping[str, Any]) -> Labelled:
    parsed = _parsed(LabelledVolume, table)
    if missing := {"image", "label"} - parsed.keys():
        raise InputError(f"A labelled volume lacks the setting '{min(missing)}'. Add it.")
    return Labelled(**dict.fromkeys(LabelledVolume.__annotations__) | parsed)


def _voxel_size(given: Any) -> Any:
    """Return a voxel's sides in nm. Text with a unit is kept, so that the config as run has that too."""
    sides = tuple(map(float, in_nanometres(given)))
    if not all(0 < side < float("inf") for side in sides):
        raise InputError(f"voxel_size needs three numbers above 0, Z,Y,X, such as 40,4,4 in nm, not {given}.")
    return given if has_unit(given) else sides


def _plain(value: Any) -> Any:
    if isinstance(value, _Table):
        return value.as_table()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return str(value)  # A `Preset` too.
    return value if isinstance(value, int | float) else f"<{type(value).__name__}>"


def _read(path: Path) -> dict[str, Any]:
    try:
        return _with_raw_bytes(read_toml(path, MAX_BYTES))
    except InputError as error:
        raise InputError(f"{error}{' Volumes go to --image and --label.' * (path.suffix != '.toml')}") from None


def _with_raw_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_raw_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_raw_bytes, value))
    return value.translate({stand_in: raw for raw, stand_in in _RAW_BYTES.items()}) if isinstance(value, str) else value


def _anchor(settings: dict[str, Any], folder: Path, out: Any) -> dict[str, Any]:
    """Make paths absolute, so that the config as run means the same from any folder."""

    def anchor(key: str, value: Any) -> Any:
        if key in _GROUPS and isinstance(value, list | tuple):
            return [_anchor(table, folder, out) if isinstance(table, dict) else table for table in value]
        if key == "net" and (preset := preset_name(value, folder, out if isinstance(out, str) else None)):
            return preset
        if key == "net" and isinstance(value, str | Path):  # A bare word that is no file is a mistyped preset.
            return locate(value, folder) if "." in str(value) or (folder / value).exists() else value
        if key == "out":
            refuse_url(value)
        is_path = key.removeprefix("val_") in ("out", "weights", "image", "label", "mask")
        return locate(value, folder) if is_path else value

    return {key: anchor(key, value) for key, value in settings.items()}
