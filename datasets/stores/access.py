"""tensorstore's key-value stores and arrays, with errors that say what failed and hold no secret."""

import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from ...engine.errors import InputError, without_secrets
from .url import Location, Url

RETRIES = {"max_retries": 8, "initial_delay": "0.25s", "max_delay": "20s"}  # About a minute in all.
_REQUESTS = 64  # Under way at once.
_CACHE_BYTES = 64 << 20  # Decoded remote chunks, which neighbouring boxes share.
_REFUSALS = ("400", "401", "403")  # S3 answers an expired token with 400.
_STALL_SECONDS = 60  # A connection that is silent for this long is dropped, and its request is tried again.


class StoreError(InputError):
    """A request that failed, even after its retries."""


class DeniedError(StoreError):
    """A request that the server refused for want of permission."""


class DamagedError(StoreError):
    """A chunk or header that arrived, but cannot be decoded."""


@cache
def library() -> Any:
    """Import tensorstore, or say how to install it."""
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(_STALL_SECONDS))
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
    try:
        import tensorstore
    except ImportError:
        raise InputError(
            "N5, precomputed and URLs need tensorstore, from znn's extra [stores]. Run: pip install tensorstore"
        ) from None
    return tensorstore


@cache
def _context() -> Any:
    """Return the connections, credentials and cache that all stores of this process share."""
    settings: dict[str, Any] = {"cache_pool#remote": {"total_bytes_limit": _CACHE_BYTES}}
    for driver in ("s3", "gcs", "http"):
        settings |= {f"{driver}_request_retries": RETRIES, f"{driver}_request_concurrency": {"limit": _REQUESTS}}
    if "AWS_ACCESS_KEY_ID" in os.environ:  # The search for other credentials would report each that it does not find.
        settings["aws_credentials"] = {"type": "environment"}
    return library().Context(settings | {"aws_credentials#anonymous": {"type": "anonymous"}})


def _spec(folder: Location, anonymous: bool) -> dict[str, Any]:
    """Return tensorstore's description of the key-value store whose keys are the files in a folder."""
    if not isinstance(folder, Url):
        return {"driver": "file", "path": f"{folder.absolute().as_posix()}/"}
    path = "".join(f"{part}/" for part in folder.parts)
    if folder.scheme == "gs":
        return {"driver": "gcs", "bucket": folder.host, "path": path}
    if folder.scheme == "s3":
        spec = {"driver": "s3", "bucket": folder.host, "path": path, "use_conditional_write": True}
        if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or ""
            spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region}
        return spec | ({"aws_credentials": "aws_credentials#anonymous"} if anonymous else {})
    login, query = folder.secret
    headers = [f"Authorization: Basic {b64encode(unquote_to_bytes(login)).decode()}"] if login else []
    server = f"{folder.scheme}://{folder.host}{'?' * bool(query)}{query}"
    return {"driver": "http", "base_url": server, "path": f"/{unquote(path)}", "headers": headers}


class Files:
    """The files in a folder and below it, by their names with slashes. Each is read or replaced whole."""

    def __init__(self, folder: Location, anonymous: bool = False):
        self._folder = folder
        with requesting(folder):
            self._store = library().KvStore.open(_spec(folder, anonymous), context=_context()).result()

    def request(self, name: str) -> Callable[[], bytes | None]:
        """Start to read a file, and return a function that waits for what `read` gives."""
        answer = self._store.read(name)

        def wait() -> bytes | None:
            with requesting(self._folder):
                result = answer.result()
            return result.value if result.state == "value" else None

        return wait

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        return self.request(name)()

    def write(self, name: str, content: bytes | None) -> None:
        """Replace a file, or remove it if `content` is None."""
        with requesting(self._folder, "write"):
            self._store.write(name, content).result()

    def create(self, name: str, content: bytes) -> None:
        """Write a file unless it exists. Of two that try at once, the server lets one succeed."""
        with requesting(self._folder, "write"):
            if (found := self._store.read(name).result()).state == "missing":
                self._store.write(name, content, if_equal=found.stamp.generation).result()

    def copy(self, name: str, target: "Files") -> None:
        """Copy a file to another folder."""
        if (content := self.read(name)) is None:
            raise StoreError(f"{self._folder / name} has been removed. Repeat the command.")
        target.write(name, content)

    def names(self, seconds: float | None = None) -> list[str]:
        """List all files, in a time of at most `seconds`."""
        listing = self._store.list()
        with requesting(self._folder, "list"):
            try:
                keys = listing.result(timeout=seconds)
            except TimeoutError:
                listing.cancel()
                raise StoreError(f"{self._folder} has too many files to search. Give an array's address.") from None
        return sorted(key.decode(errors="replace") for key in keys if not key.endswith(b"/"))


def open_tensor(folder: Location, spec: dict[str, Any], anonymous: bool = False, **options: Any) -> Any:
    """Return the `tensorstore.TensorStore` that `spec` describes in a folder, with indices that start at 0."""
    with requesting(folder):
        whole = spec | {"kvstore": _spec(folder, anonymous)}
        return library().open(whole, context=_context(), **options).result().translate_to[0]


class Chunks:
    """A stored array whose chunks are fetched and decoded side by side. Only one that does not exist reads as blank."""

    def __init__(self, folder: Location, spec: dict[str, Any], anonymous: bool = False, is_reversed: bool = False):
        """An array that `is_reversed` lists its fastest axis first, as x,y,z. Here it has NumPy's order."""
        if isinstance(folder, Url):
            spec = spec | {"cache_pool": "cache_pool#remote", "recheck_cached_data": "open"}
        tensor = open_tensor(folder, spec, anonymous, read=True)
        self._folder, self._tensor = folder, tensor.T if is_reversed else tensor
        self.shape, self.dtype = self._tensor.shape, self._tensor.dtype.numpy_dtype
        self.chunks = self._tensor.chunk_layout.read_chunk.shape

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with requesting(self._folder):
            return self._tensor[index].read().result()


@contextmanager
def requesting(place: Location, verb: str = "read") -> Iterator[None]:
    """Turn tensorstore's errors into a `StoreError`. Theirs are dropped: they quote URLs, headers and replies."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise _explained(str(error), place, verb) from None


def _explained(text: str, place: Location, verb: str) -> StoreError:
    start, status = f"Cannot {verb} {place}:", re.search(r"http_response_code='(\d+)'", text)
    cause = without_secrets(re.split(r" \[[a-z_ ]+='", text)[0])[:400]
    if (status and status[1] in _REFUSALS) or (isinstance(place, Url) and text.startswith("PERMISSION_DENIED")):
        return denial(place, verb)
    if (status and status[1] == "404") or "Failed to resolve aws_region" in text:
        return StoreError(f"{start} there is no such bucket. Check the address.")
    if status or "CURL error" in text:
        fault = re.search(r"CURL error[^\[:]*", cause)
        cause = f"the server answered with HTTP status {status[1]}" if status else fault[0].strip() if fault else ""
        return StoreError(f"{start} {cause}. Check the address and the connection, and repeat the command.")
    if re.match("FAILED_PRECONDITION|INVALID_ARGUMENT|DATA_LOSS|OUT_OF_RANGE", text):
        return DamagedError(f"{start} {cause.partition(': ')[2]}. It is damaged, or of a kind that znn does not read.")
    return StoreError(f"{start} {cause}.")


def denial(place: Location, verb: str = "read") -> DeniedError:
    """Return the error for a place to which access is refused."""
    kinds = {
        "s3": "your credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE)",
        "gs": "your credentials (gcloud auth application-default login, or GOOGLE_APPLICATION_CREDENTIALS)",
    }
    needed = kinds.get(getattr(place, "scheme", ""), "its password or signature, which znn never stores")
    return DeniedError(f"Cannot {verb} {place}: access is denied. Check the address and {needed}.")
