"""Log lines and progress. Both go to stdout, because Grand Challenge flags any job that writes to stderr."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_S = 10.0

log = logging.getLogger("beam3r")


def log_to_stdout() -> None:
    log.handlers = [logging.StreamHandler(sys.stdout)]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def progress(total: int, unit: str = "maps") -> Iterator[Callable[[], None]]:
    """Give a function to call after each step. A terminal shows a bar; a log gets a line now and then."""
    if sys.stdout.isatty():
        from rich import progress as bars

        columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TextColumn(unit), bars.TimeRemainingColumn()
        with bars.Progress(*columns, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(unit, total=total)
            yield lambda: bar.advance(task)
        return

    done, reported = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, reported
        done += 1
        if time.monotonic() - reported >= LOG_INTERVAL_S:
            reported = time.monotonic()
            log.info("%d of %d %s", done, total, unit)

    yield advance
