"""What every reader and writer shares: errors that name their file, and outputs that appear only when complete."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from beam3r.errors import InputError, is_out_of_memory


@contextmanager
def naming(*places: object) -> Iterator[None]:
    """Put a file, and perhaps a place within it, in front of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(": ".join(map(str, (*places, error)))) from error


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError("expected a file, got a folder" if path.is_dir() else "no such file")


class Staging:
    """Files that are written under hidden names, and take their real names together once all are complete.

    After a failure the hidden files and the folders made for them are gone, and older outputs are untouched.
    """

    def __init__(self) -> None:
        self._hidden: dict[Path, Path] = {}
        self._reserved: set[Path] = set()
        self._new_folders: list[Path] = []
        self._renaming: Path | None = None

    def add(self, path: Path, suffix: str = "") -> Path:
        """Reserve `path` and return where to write it. `suffix` is for writers that take the format from the name."""
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
        if (resolved := path.parent.resolve() / path.name) in self._reserved:
            raise InputError(f"{path}: two outputs would have this name")
        self._reserved.add(resolved)
        hidden = path.with_name(f".{secrets.token_hex(6)}.partial{suffix}")
        try:
            for folder in reversed([parent for parent in path.parents if not parent.exists()]):
                folder.mkdir(exist_ok=True)
                self._new_folders.append(folder)
            hidden.touch(exist_ok=False)  # an unwritable place fails now, before any dose is computed
            hidden.unlink()  # ext4 flushes a file on closing if opening it truncated one
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        self._hidden[hidden] = path
        return hidden

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None:
                try:
                    self._rename()
                except (KeyboardInterrupt, SystemExit):  # stopping now would leave old and new files side by side
                    self._rename()
                    raise
            elif isinstance(error, OSError) and error.filename and Path(error.filename) in self._hidden:
                error.filename = str(self._hidden[Path(error.filename)])
        finally:
            for hidden in self._hidden:
                hidden.unlink(missing_ok=True)
            for folder in reversed(self._new_folders):
                with suppress(OSError):  # something else has been put there since
                    folder.rmdir()

    def _rename(self) -> None:
        for hidden, path in list(self._hidden.items()):
            if hidden is not self._renaming or hidden.exists():
                with suppress(OSError):  # a private file stays private; a new one has no mode to keep
                    shutil.copymode(path, hidden)
                self._renaming = hidden
                hidden.replace(path)
            del self._hidden[hidden]
        self._new_folders = []


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in errors such as a full disk, which the system reports without one."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


def describe(error: BaseException) -> str:
    """An error as one line for a user."""
    if isinstance(error, InputError):
        text = str(error)
    elif isinstance(error, OSError):
        text = ": ".join(str(part) for part in (error.filename, error.strerror) if part) or str(error)
    elif is_out_of_memory(error):
        text = f"out of memory: {error}".removesuffix(": ")
    else:
        text = f"{type(error).__name__}: {error}"
    return " ".join(text.splitlines())
