"""Ctrl-C, SIGTERM and a closed terminal end a command by an exception, so that its unfinished files are removed."""

import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

# Windows has no SIGHUP, and only it has SIGBREAK.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class _Stop(SystemExit):
    pass


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """The first signal stops the work, and later ones do not stop the clean-up."""
    under_way: weakref.WeakSet[_Stop] = weakref.WeakSet()  # empty again if a library swallowed the exception

    def noted(stop: _Stop) -> _Stop:
        under_way.add(stop)
        return stop

    def handle(number: int, _: object) -> None:
        if not under_way:
            raise noted(_Stop(128 + number))

    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    for number in heeded:
        signal.signal(number, handle)
    try:
        yield
    except Exception:
        for stop in under_way:  # an interrupted import of a compiled library comes out as some other error
            sys.exit(stop.code)
        raise
    finally:
        for number in heeded:  # Python is about to exit, and may have to wait for a thread that is cleaning up
            signal.signal(number, (lambda *_: None) if under_way else signal.SIG_DFL)
