"""Addresses in buckets and on web servers. A password or signature is taken out of an address as soon as it is seen."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...engine.errors import LOGIN, InputError

SCHEMES = ("s3", "gs", "https", "http")
_URL = re.compile(
    r"(?:(?:precomputed|n5|zarr[23]?)://)?"  # Neuroglancer names the format before the URL, or after a bar.
    rf"(?P<scheme>[a-z][a-z0-9]+)://(?:(?P<login>{LOGIN})@)?(?P<host>[^/?]*)(?P<path>[^?|]*)"
    r"(?:\?(?P<query>[^|]*?)(?P<dataset>:/(?!/)[^|&=:]*)?)?(?:\|.*)?",
    re.IGNORECASE | re.DOTALL,
)


class Secret(NamedTuple):
    """The parts of a web address that grant access: `user:password`, and the query after the question mark."""

    login: str = ""
    query: str = ""

    def __repr__(self) -> str:
        return "Secret()"


_SECRETS: dict[str, Secret] = {}  # Those that this process has been given, by the address that they came with.


@dataclass(frozen=True)
class Url:
    """A folder or file in a bucket or on a web server. It has those parts of `Path` that need no request."""

    scheme: str
    host: str  # Or the bucket.
    parts: tuple[str, ...] = ()
    secret: Secret = field(default=Secret(), compare=False)
    # The requests for headers, by folder. All that is derived from one parsed address shares them.
    requests: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return "/".join((f"{self.scheme}://{self.host}", *self.parts))

    def __truediv__(self, name: str) -> "Url":
        return replace(self, parts=(*self.parts, *(part for part in name.split("/") if part not in ("", "."))))

    def __reduce__(self) -> tuple:
        return Url, (self.scheme, self.host, self.parts, self.secret)

    @property
    def is_bucket(self) -> bool:
        """Whether the store can be listed and written, which a web server cannot."""
        return self.scheme in ("s3", "gs")

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.host

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Url":
        return replace(self, parts=self.parts[:-1])

    @property
    def parents(self) -> list["Url"]:
        return [replace(self, parts=self.parts[:count]) for count in reversed(range(len(self.parts)))]

    def resolve(self) -> "Url":
        return self

    absolute = resolve


Location = Path | Url


def on_disk(locations: Iterable[Location]) -> list[Path]:
    """Return those locations that are paths."""
    return [each for each in locations if isinstance(each, Path)]


def is_url(address: object) -> bool:
    """Tell whether an address is a URL, and not a path or an array."""
    return isinstance(address, str) and bool(_URL.fullmatch(address))


def refuse_url(out: object) -> None:
    """Refuse a URL for an output that can only go to a disk, where it would make a folder named `s3:`."""
    if re.match(rf"({'|'.join(SCHEMES)}):[/\\]", str(out)):  # A `Path` keeps only one of the slashes.
        raise InputError(f"Only volumes can be written to a bucket. Give a path on a disk in place of {out}.")


def public(address: str) -> str:
    """Return an address as it may be shown and stored. In this process, it still opens with the secret that it had."""
    if not (match := _URL.fullmatch(address)):
        return address
    scheme, secret = match["scheme"].lower(), Secret(match["login"] or "", match["query"] or "")
    shown = f"{scheme}://{match['host']}{match['path']}{match['dataset'] or ''}"
    if any(secret):
        if not scheme.startswith("http"):
            raise InputError(f"Leave keys and options out of {shown}. Credentials come from the environment.")
        _SECRETS[str(_split(shown)[0])] = secret
    return shown


def split_url(address: str) -> tuple[Url, str | None]:
    """Split `URL` or `URL:/DATASET` into a URL, which carries its secret, and a dataset."""
    url, dataset = _split(public(address))
    if url.scheme not in SCHEMES or not url.host:
        raise InputError(f"Cannot open {url}. A URL starts with s3://BUCKET, gs://BUCKET or https://HOST.")
    known = (_SECRETS.get(str(each)) for each in (url, *url.parents))
    return replace(url, secret=next(filter(None, known), Secret())), dataset


def _split(shown: str) -> tuple[Url, str | None]:
    scheme, _, rest = shown.partition("://")
    rest, _, dataset = re.sub(r"(\.zarr|\.n5|\.precomputed):(?!/)", r"\1:/", rest).partition(":/")
    host, _, path = rest.partition("/")
    return Url(scheme, host) / path, dataset.strip("/") or None
