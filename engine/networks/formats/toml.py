"""The native network file: `[inputs]`, `outputs`, and a `[[layer]]` table for each layer."""

import re
from collections.abc import Collection
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ...errors import InputError, suggest
from ..layers import Layer, LayerError, same_padding
from ..layers.activation import FUNCTIONS
from ..layers.base import ONES, TYPES
from ..network import MAX_LAYERS, Network
from . import NetworkRequest
from .textfile import parse_toml, read_text

LINE = "__line__"
OPENING = re.compile(r"""\s*(?:(\[\[\s*["']?layer["']?(?:\.step)*\s*]]).*|(?:\w+\s*=\s*\[\s*)?\{(?=\s*\w))""")
TRIPLES = ("size", "stride", "dilation", "repeat", "factor", "output_padding")
PAIRS = ("padding", "margins")


def read(path: Path, request: NetworkRequest) -> Network:
    """Read a network file. One without `[inputs]` has a single input, named `input`, with the channels requested."""
    reader = _Reader(path)
    table = reader.parse()
    reader.refuse_unknown(table, ("inputs", "outputs", "layer"), 1)
    inputs = reader.validated(dict[str, int], table.get("inputs", {"input": request.channels or 1}), "inputs", 1)
    outputs = reader.validated(tuple[str, ...], _listed(table.get("outputs", ())), "outputs", 1)
    try:
        layers = reader.layers(table.get("layer"), next(iter(inputs), ""), 1)
        return Network(inputs, layers, outputs, seed=request.seed)
    except LayerError as error:
        raise reader.fault(str(error), reader.starts.get(error.layer, 1)) from error


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = read_text(path).split("\n")
        self.starts: dict[str, int] = {}

    def parse(self) -> dict[str, Any]:
        """Parse the file, with each layer's line number written into its table, as tomllib keeps no positions."""
        parse_toml("\n".join(self.lines), self.path)  # So that bad syntax is reported at its own line.
        return parse_toml("\n".join(_numbered(line, n) for n, line in enumerate(self.lines, 1)), self.path)

    def fault(self, cause: str, start: int, key: str = "") -> InputError:
        """Return an error at the line of `key` in the table that opens at line `start`, or else at that line."""
        setting, line = re.compile(rf"[\s\[]*{re.escape(key[:100])}\s*[=\]]"), start
        for number, text in enumerate(self.lines[start - 1 :] if key else (), start):
            if setting.match(text):
                line = number
                break
            if number > start > 1 and OPENING.match(text):
                break
        return InputError(f"{self.path}, line {line}: {cause}")

    def refuse_unknown(self, table: dict[str, Any], known: Collection[str], start: int) -> None:
        for key in table:
            if key not in known:
                raise self.fault(f"There is no key '{key[:40]}' here. {suggest(key, known)}", start, key)

    def validated(self, kind: Any, value: Any, key: str, start: int) -> Any:
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            is_misshapen = key in TRIPLES + PAIRS and first["type"] in ("missing", "too_long", "tuple_type")
            cause = "It needs one number, or a value for each of z, y and x" if is_misshapen else first["msg"]
            raise self.fault(f"{key} cannot be {repr(value)[:60]}. {cause}.", start, key) from error

    def layers(self, tables: Any, previous: str, start: int, inner: bool = False) -> tuple[Layer, ...]:
        header = "[[layer.step]]" if inner else "[[layer]]"
        if not (isinstance(tables, list) and 0 < len(tables) <= MAX_LAYERS and all(type(t) is dict for t in tables)):
            raise self.fault(f"There must be 1 to {MAX_LAYERS} layers, each under {header}.", start)
        layers: list[Layer] = []
        for index, table in enumerate(tables, 1):
            line = table.pop(LINE, start)
            if inner and "step" in table:
                raise self.fault("A step cannot hold another step. Put recurrent layers one after the other.", line)
            for word, part in self.expanded(table, index, line):
                layers.append(self.layer(word, part, layers[-1].name if layers else previous, line))
        return tuple(layers)

    def choice(self, table: dict[str, Any], key: str, known: Collection[str], line: int) -> str:
        """Take `key` out of the table, and return its value, which must be one of the `known` words."""
        word = self.validated(str, table.pop(key), key, line)
        if word not in known:
            raise self.fault(f"'{word[:40]}' is no {key}. {suggest(word, known)}", line, key)
        return word

    def expanded(self, table: dict[str, Any], index: int, line: int) -> list[tuple[str, dict[str, Any]]]:
        """Return the types and settings of the layers that one table stands for.

        `norm` and `activation` become layers of their own, and the last takes the name.
        """
        if "type" not in table:
            raise self.fault('The layer has no type. Add one, such as type = "conv".', line)
        parts = [(self.choice(table, "type", [*TYPES, *FUNCTIONS], line), table)]
        if "norm" in table:
            parts.append((self.choice(table, "norm", ("batch", "instance", "layer"), line) + "_norm", {}))
        if "activation" in table:
            parts.append((self.choice(table, "activation", [*FUNCTIONS, "prelu"], line), {}))
        name = self.validated(str, table.get("name", f"{parts[0][0]}{index}"), "name", line)
        for position, (word, part) in enumerate(parts, 1):
            part["name"] = name if position == len(parts) else f"{name}.{word}"
            self.starts[part["name"]] = line
        return parts

    def layer(self, word: str, table: dict[str, Any], previous: str, line: int) -> Layer:
        if word in FUNCTIONS:
            word, table["function"] = "activation", word
        kind = TYPES[word]
        self.refuse_unknown(table, [*(field.name for field in fields(kind)), "norm", "activation"], line)
        table["inputs"] = _listed(table.get("inputs", [previous] if kind.arity[0] else []))
        same = "size" in table and table.get("padding") == "same"
        if same or table.get("padding") == "valid":
            table["padding"] = 0
        settings: dict[str, Any] = {}
        for field in fields(kind):
            key = field.name
            if key not in table:
                if field.default is MISSING:
                    raise self.fault(f"A {word} layer needs '{key}'. Add it.", line)
            elif key == "step":
                settings[key] = self.layers(table[key], "input", line, inner=True)
            else:
                settings[key] = self.validated(field.type, _spelled_out(key, table[key]), key, line)
        if same:
            settings["padding"] = same_padding(settings["size"], settings.get("dilation", ONES))
            if word == "conv_transpose":  # So that the output is exactly `stride` times the input.
                settings.setdefault("output_padding", tuple(step - 1 for step in settings.get("stride", ONES)))
        return kind(**settings)


@cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))


def _numbered(line: str, number: int) -> str:
    if not (opening := OPENING.match(line)):
        return line
    return f"{line}\n{LINE} = {number}" if opening[1] else line.replace("{", f"{{{LINE} = {number}, ", 1)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _spelled_out(key: str, value: Any) -> Any:
    """Expand a short setting: one number stands for all three axes, and one width for both sides."""
    if key in TRIPLES + PAIRS and isinstance(value, int | float):
        value = [value] * 3
    if key in PAIRS and isinstance(value, list):
        return [[side, side] if isinstance(side, int) else side for side in value]
    return value
