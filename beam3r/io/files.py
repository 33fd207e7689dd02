"""What every reader and writer shares: errors that name their file, and outputs that appear only when complete."""

import errno
import os
import secrets
import shutil
import stat
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Self

from beam3r.errors import InputError, is_out_of_memory

FOLDER_ATTEMPTS = 5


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


def destination(path: Path) -> Path:
    """The file that writing to `path` would reach, through links and through `..` after folders yet to be made."""
    return Path(os.path.realpath(path))


class Staging:
    """Files that are written under hidden names, and take their real names together once all are complete.

    None may replace one of `inputs`, which are looked at only if an output exists already. After a failure the hidden
    files and the folders made for them are gone, and older outputs are untouched.
    """

    def __init__(self, inputs: Iterable[Path | None] = ()) -> None:
        self._inputs = inputs
        self._outputs: dict[Path, tuple[Path, Path]] = {}  # for each hidden file, the given name and its destination
        self._file_names: set[str] = set()
        self._folder_names: set[str] = set()
        self._markers: dict[Path, Path] = {}
        self._new_folders: list[Path] = []
        self._stale: list[Path] = []
        self._renaming: Path | None = None

    def check(self, path: Path) -> None:
        """Refuse an output that is an input under any name."""
        if (source := self._input_at(path)) is not None:
            raise InputError(f"{path}: this output would overwrite an input{'' if source == path else f', {source}'}")

    def add(self, path: Path, suffix: str = "") -> Path:
        """Reserve `path` and return where to write it. `suffix` is for writers that take the format from the name."""
        self.check(path)
        target = destination(path)
        self._claim_name(path, target)
        try:
            self._hold(target.parent)
            self._make(path.parent)  # `new/../dose.mha` can be opened only once `new` exists
            _require_replaceable(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        hidden = _hidden_in(target.parent, suffix)
        self._outputs[hidden] = path, target
        return hidden

    def remove(self, path: Path) -> None:
        """Delete an earlier run's output along with the renaming, lest it pass for this run's. An input stays."""
        if self._input_at(path) is None and _name_key(destination(path)) not in self._file_names:
            self._stale.append(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None:
                _to_the_end(self._rename)  # stopping now would leave old and new files side by side
            elif isinstance(error, OSError) and error.filename and Path(error.filename) in self._outputs:
                error.filename = str(self._outputs[Path(error.filename)][0])
        finally:
            _to_the_end(self._clean_up)

    @cached_property
    def _inputs_by_identity(self) -> dict[Hashable, Path]:
        return {_identity(path): path for path in filter(None, self._inputs)}

    def _input_at(self, path: Path) -> Path | None:
        identity = _identity(destination(path))
        return None if identity is None else self._inputs_by_identity.get(identity)

    def _claim_name(self, path: Path, target: Path) -> None:
        name, folders = _name_key(target), set(map(_name_key, target.parents))
        if name in self._file_names:
            raise InputError(f"{path}: two outputs would have this name")
        if name in self._folder_names or not folders.isdisjoint(self._file_names):
            raise InputError(f"{path}: one output would be a file, and another needs a folder of the same name")
        self._file_names.add(name)
        self._folder_names |= folders

    def _hold(self, folder: Path) -> None:
        """Keep a file in the folder. It shows now that we can write, and stops a failing command from removing it."""
        if folder in self._markers:
            return
        marker = self._markers[folder] = _hidden_in(folder)
        for attempts_left in reversed(range(FOLDER_ATTEMPTS)):
            try:
                self._make(folder)
                return marker.touch(exist_ok=False)
            except FileNotFoundError:  # that command was quicker
                if not attempts_left:
                    raise

    def _make(self, folder: Path) -> None:
        if not folder.exists() and folder != folder.parent:
            self._make(folder.parent)
            if not folder.exists():
                self._new_folders.append(folder)
                folder.mkdir(exist_ok=True)

    def _rename(self) -> None:
        for hidden, (path, target) in list(self._outputs.items()):
            if hidden is not self._renaming or hidden.exists():
                with suppress(OSError):  # a private file stays private; a new one has no mode to keep
                    shutil.copymode(target, hidden)
                self._renaming = hidden
                try:
                    hidden.replace(target)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(path)) from error
            del self._outputs[hidden]
        self._new_folders = []
        for path in self._stale:
            path.unlink(missing_ok=True)

    def _clean_up(self) -> None:
        for hidden in *self._outputs, *self._markers.values():
            with suppress(OSError):
                hidden.unlink()
        for folder in reversed(self._new_folders):
            with suppress(OSError):  # something else has been put there since
                folder.rmdir()


def _hidden_in(folder: Path, suffix: str = "") -> Path:
    return folder / f".{secrets.token_hex(6)}.partial{suffix}"


def _identity(path: Path) -> Hashable:
    """The same for every name of one file, and None if there is no file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else _name_key(destination(path))  # 0 on some shares


def _name_key(path: Path) -> str:
    """Windows and macOS take names that differ only in case for one, and macOS also both ways to write an accent."""
    return unicodedata.normalize("NFD", str(path)).casefold()


def _require_replaceable(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise InputError(f"{path}: an output must be a file, not a device or a pipe")
    path.open("r+b").close()  # fails if it is read-only or, on Windows, locked by another program


def _to_the_end(step: Callable[[], None]) -> None:
    """Finish a step that can be begun again, however often the user interrupts it."""
    try:
        step()
    except (KeyboardInterrupt, SystemExit):
        _to_the_end(step)
        raise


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
