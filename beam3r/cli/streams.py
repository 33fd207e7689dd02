"""Standard streams that are closed, lose their reader, or cannot show a letter must not cost a result."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

# A broken pipe, the same on Windows, and a terminal that has been closed.
READER_GONE = errno.EPIPE, errno.EINVAL, errno.EIO


class _Stdout:
    """After its first failure, it writes to nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            self.failure = error
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """A failure other than a lost reader, such as a full disk, is raised once the work is done."""
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:  # or an output file would get its descriptor, and libraries' messages with it
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+", encoding="utf-8"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    stdout = _Stdout(sys.stdout)
    try:
        with redirect_stdout(stdout):  # type: ignore[type-var]
            yield
    except SystemExit as end:
        if not end.code and stdout.failure and stdout.failure.errno not in READER_GONE:
            raise OSError(stdout.failure.errno, stdout.failure.strerror, "stdout") from None
        raise
