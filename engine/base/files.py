"""Replacing files so that a kill or a full disk leaves the old content or the new, and checking for free space."""

import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError

# What `flock` gives on Lustre mounted without it, on NFS without its lock daemon, on some SMB mounts, and on Cray DVS.
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, 524)
LOCK_VIOLATION = 33  # The error code by which Windows tells that another handle holds a lock.
WINDOWS = sys.platform == "win32"  # There, a file cannot be renamed, replaced or removed while it is open.
_RENAME_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0)  # Seconds.


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Write a file, or the file that a symbolic link names, through `drafting`. A failure is an `InputError`."""
    target = Path(os.path.realpath(path))
    try:
        with drafting(target, durable) as draft, draft.open("xb") as file:
            if target.exists():  # A private file's draft is private from its first byte.
                copy_permissions(target, draft)
            file.write(content)
    except OSError as error:
        remedy = "Check the folder and its free space" if error.errno else "Mend that and repeat the command"
        raise InputError(f"Cannot write {path}: {error.strerror or error}. {remedy}.") from error


@contextmanager
def drafting(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield the path for a draft, which replaces `target` in one step if the `with` block ends without an error.

    A `durable` file goes through `replace_file`. Any other is only renamed, which is quicker, but a power cut may tear
    it. A kill can leave the draft beside the file, named `.NAME.*.part`.
    """
    draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}.part")
    try:
        yield draft
        (replace_file if durable else rename)(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def rename(source: Path, target: Path) -> None:
    """Move a file or folder in one step, over any file at `target`.

    On Windows this waits a few seconds for both to be closed, as a virus scanner opens each new file for a moment.
    """
    if not WINDOWS:
        source.replace(target)
        return
    for pause in 0, *_RENAME_PAUSES:
        time.sleep(pause)
        with suppress(PermissionError):
            source.replace(target)
            return
    raise PermissionError("it is open in some program, or is read-only")


def replace_file(draft: Path, target: Path) -> None:
    """Move a finished draft to `target`, on the same file system. At every moment `target` is whole, old or new.

    The file keeps its permissions, group and hard links. The other names of a hard-linked file cannot be found, so
    the new content is copied into it while the draft stands in for it: see `restore_hard_links`.
    """
    sync(draft)
    if target.exists():
        copy_permissions(target, draft)
        if target.stat().st_nlink > 1 and os.access(target, os.W_OK):
            require_space(target, draft.stat().st_size - target.stat().st_size)
            _set_aside(target).unlink(missing_ok=True)
            os.link(target, _set_aside(target))
    rename(draft, target)
    sync(target.parent)
    restore_hard_links(target)


def restore_hard_links(target: Path) -> None:
    """Give a replaced file's other names its new content, and join it to them again. This may be repeated."""
    linked = _set_aside(target)
    if not linked.exists():
        return
    if not linked.samefile(target):
        shutil.copyfile(target, linked)
        sync(linked)
        rename(linked, target)
    linked.unlink(missing_ok=True)


def _set_aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.linked")


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the owner, group, mode and access control list of `source`, as far as the system allows.

    On Windows, `target` keeps the permissions that it has inherited from its folder.
    """
    if WINDOWS:
        return
    status = source.stat()
    for owner, group in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(OSError):
            os.chown(target, owner, group)
    with suppress(OSError):  # FAT and some SMB mounts have no modes.
        shutil.copystat(source, target)
        os.utime(target)


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk.

    Windows, and some SMB, sshfs and WSL mounts, cannot sync a folder. Each has its own error, so a folder's is ignored.
    """
    try:
        handle = os.open(path, os.O_RDWR if WINDOWS else os.O_RDONLY)  # Windows syncs only what is open for writing.
        try:
            sync_descriptor(handle)
        finally:
            os.close(handle)
    except OSError as error:
        if not path.is_dir() and error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise


def sync_descriptor(handle: int) -> None:
    """Wait until what has been written to an open file or folder is on the disk."""
    os.fsync(handle)
    if sys.platform == "darwin" and not os.path.isdir(handle):  # There, `fsync` leaves data in the drive's own cache.
        import fcntl

        with suppress(OSError):  # Network file systems may not know this request.
            fcntl.fcntl(handle, fcntl.F_FULLFSYNC)


def free_space(path: Path) -> int:
    """Return the free bytes on the disk that holds `path`, which need not exist yet."""
    path = path.resolve()
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def require_space(path: Path, needed: int, what: str = "", remedy: str = "write to another disk") -> None:
    """Refuse to go on unless `needed` bytes are free at `path`. The message starts "`what` needs", or with the path."""
    if needed > (free := free_space(path)):
        raise InputError(
            f"{what or path} needs {needed / 1e9:.3g} GB of disk space, but only {free / 1e9:.3g} GB is free. "
            f"Make room, or {remedy}."
        )
