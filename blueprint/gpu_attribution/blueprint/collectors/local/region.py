"""A part of a file, as a stream that is opened only when it is read."""

import errno
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace

from gpu_attribution.blueprint.collectors.local.dated_log import after_hole
from gpu_attribution.blueprint.core.file_access import FileAccess


@dataclass
class FileRegion:
    access: FileAccess
    path: str
    inode: int
    start: int
    end: int
    # Seconds for one read.
    timeout: float
    position: int = 0

    def read(self, size: int, /) -> bytes:
        size = min(size, self.end - self.start - self.position)
        if size <= 0:
            return b""
        result: Future[tuple[int, bytes]] = Future()
        # Nothing can end a read that is stuck on a dead mount, so it is left to a thread of its own.
        threading.Thread(target=self._read, args=(self.start + self.position, size, result), daemon=True).start()
        try:
            offset, data = result.result(self.timeout)
        except TimeoutError as error:
            raise OSError(errno.ETIMEDOUT, f"a read took more than {self.timeout:g} s") from error
        self.position = offset + len(data) - self.start
        return data

    def again(self) -> "FileRegion":
        return replace(self, position=0)

    def _read(self, offset: int, size: int, result: Future[tuple[int, bytes]]) -> None:
        try:
            with self.access.open(self.path) as file:
                status = os.fstat(file.fileno())
                if status.st_ino != self.inode or status.st_size < self.end:
                    raise OSError(errno.ESTALE, "it was emptied or replaced while it was being read")
                offset = after_hole(file, offset, self.end)
                result.set_result((offset, os.pread(file.fileno(), min(size, self.end - offset), offset)))
        except OSError as error:
            result.set_exception(error)
