"""A case counts as finished only while its inputs, settings and outputs are as they were when it ended."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from beam3r.cohort.runner import Outcome
from beam3r.io.files import Staging, writing


def record_path(folder: Path, name: str) -> Path:
    return folder / ".beam3r" / f"{name}.json"


def unless_finished(
    record: Path, settings: object, inputs: Iterable[Path], outputs: Sequence[Path], work: Callable[[], Outcome]
) -> Outcome:
    """Do the work and note it in `record`, or else give the result noted there. `settings` count by their repr."""
    before = _digest([version("beam3r"), settings, *map(_stamp, inputs)])

    def fingerprint() -> str:
        return _digest([before, *map(_stamp, outputs)])

    with suppress(OSError, ValueError, LookupError, TypeError):  # without a readable record, the case is done again
        if (stored := json.loads(record.read_bytes()))["fingerprint"] == fingerprint():
            return Outcome(stored["result"], skipped=True)
    outcome = work()
    with Staging() as staging, writing(record):
        staging.add(record).write_text(json.dumps({"fingerprint": fingerprint(), "result": outcome.result}), "utf-8")
    return outcome


def _stamp(path: Path) -> tuple[str, int, int] | None:
    """Reading a case's gigabytes of maps to hash them would cost about as much as scoring them."""
    if not path.exists():
        return None
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
