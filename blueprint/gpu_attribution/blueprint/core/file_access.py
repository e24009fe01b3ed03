"""Opens only what a job's owner may have us read. They choose its path, and this process may be privileged."""

import errno
import io
import os
import stat
from collections.abc import Sequence
from pathlib import Path


class FileAccess:
    def __init__(self, uid: int | None, roots: Sequence[Path]) -> None:
        self._uid = uid
        self._roots = roots

    def open(self, path: str) -> io.FileIO:
        """What is checked is the open file, so swapping a link in after the check gains nothing."""
        # O_PATH does not open the file itself: that would wait on a FIFO, and may set a device going.
        handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
        try:
            status, opened = os.fstat(handle), Path(f"/proc/self/fd/{handle}")
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, "refused: it is a folder")
            if not stat.S_ISREG(status.st_mode):
                raise PermissionError(errno.EPERM, "refused: not a regular file")
            if status.st_uid != self._uid and not any(map(opened.readlink().is_relative_to, self._roots)):
                raise PermissionError(errno.EPERM, "refused: neither the job's user's file nor under files.roots")
            return io.FileIO(opened)
        finally:
            os.close(handle)
