"""One job for each case. A failure is that case's outcome, and the others go on."""

import logging
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from beam3r.errors import InputError
from beam3r.io.files import describe
from beam3r.progress import Progress, silent

CONNECT_TIMEOUT_S = 10

log = logging.getLogger("beam3r")


@dataclass(frozen=True)
class Outcome:
    """`result` is plain data, which can be stored as JSON and sent between machines."""

    result: Any = None
    summary: str = "done"
    skipped: bool = False
    error: str | None = None


Job = Callable[[Progress], Outcome]  # for a cluster it must pickle, and its paths must be absolute


def run_cases(jobs: Mapping[str, Job], scheduler: str | None = None, progress: Progress = silent) -> dict[str, Outcome]:
    """Log each case as it ends, and return the outcomes in the jobs' order."""
    outcomes: dict[str, Outcome] = {}
    with closing(_here(jobs, progress) if scheduler is None else _on_cluster(jobs, scheduler)) as ending:
        for name, outcome in ending:
            outcomes[name] = outcome
            state = "skipped, already finished" if outcome.skipped else outcome.summary
            log.info(
                "[%d/%d] %s: %s", len(outcomes), len(jobs), name, f"failed: {outcome.error}" if outcome.error else state
            )
    return {name: outcomes[name] for name in jobs}


def failures(outcomes: Mapping[str, Outcome]) -> dict[str, str]:
    return {name: outcome.error for name, outcome in outcomes.items() if outcome.error}


def require_success(outcomes: Mapping[str, Outcome]) -> None:
    if failed := failures(outcomes):
        name, error = next(iter(failed.items()))
        if len(outcomes) == 1:
            raise InputError(error)
        first = "the first is " * (len(failed) > 1)
        raise InputError(f"{len(failed)} of {len(outcomes)} cases failed; {first}{name}: {error}")


def _attempt(job: Job, progress: Progress = silent) -> Outcome:
    try:
        return job(progress)
    except Exception as error:
        return Outcome(error=describe(error))


def _here(jobs: Mapping[str, Job], progress: Progress) -> Generator[tuple[str, Outcome]]:
    return ((name, _attempt(job, progress)) for name, job in jobs.items())


def _on_cluster(jobs: Mapping[str, Job], scheduler: str) -> Generator[tuple[str, Outcome]]:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise InputError("scheduler: Dask is not installed; install beam3r[cluster]") from error
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"scheduler: no Dask scheduler answers at {scheduler} ({describe(error)})") from error
    with client:  # leaving it, as Ctrl-C does, withdraws the cases that have not begun
        workers = len(client.nthreads())
        log.info("%s has %d workers%s", scheduler, workers, "" if workers else "; waiting for one")
        names = {client.submit(_attempt, job, pure=False): name for name, job in jobs.items()}
        for future in as_completed(names, loop=client.loop):
            try:
                outcome = future.result()
            except CancelledError as error:
                raise InputError(f"scheduler: {scheduler} has stopped; run again for the other cases") from error
            except Exception as error:  # as when a case kills each worker that takes it
                outcome = Outcome(error=describe(error))
            yield names.pop(future), outcome
            future.release()  # or losing its worker would make the scheduler run it again
