"""Replacing a file in one step, so that a failed write loses nothing."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from typing import IO

from jaxkv.saving.schema import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read, which replaces `path` once it is safely on disk."""
    target = os.path.realpath(os.path.expanduser(path))
    folder, name = os.path.split(target)
    try:
        if os.path.isdir(target) or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if os.path.exists(target) and not os.path.isfile(target):
            raise OSError(errno.EINVAL, "Not a regular file")
        with tempfile.TemporaryDirectory(".tmp", f"{name[:50]}.", folder) as scratch:
            descriptor, draft = tempfile.mkstemp(dir=scratch)
            with open(descriptor, "w+b") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, target)
    except OSError as error:
        message = f"cannot save the cache to {os.fspath(path)}: {error.strerror or error}"
        raise OSError(error.errno, message) from error
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
