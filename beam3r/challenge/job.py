"""One job: every map of every image, streamed into the ten stacks."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from beam3r.challenge import sockets
from beam3r.challenge.metadata import ImageJob, Job
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image, Patch
from beam3r.io.doses import StackWriter, stopping, write_patch
from beam3r.io.files import Staging, naming
from beam3r.io.images import read_ct, read_image
from beam3r.io.made_with import as_fields, for_log, joined
from beam3r.io.runs import Runs
from beam3r.plan.beams import Beam, Particle

PLACEHOLDER_GRID = Grid((1, 1, 1), (1.0, 1.0, 1.0))

log = logging.getLogger(__name__)


class Engine(Protocol):
    """What jobs need of a dose engine."""

    @property
    def particle(self) -> Particle: ...

    @property
    def made_with(self) -> dict[str, str]: ...

    def warm_up(self) -> None: ...

    def check(self, beam: Beam, /) -> None: ...

    def prepare(self, image: Image, /) -> Any: ...

    def check_on(self, patient: Any, located: Mapping[str, Beam], /) -> None: ...

    def maps(self, patient: Any, beams: Sequence[Beam], cutoffs_gy: Sequence[float], /) -> Iterator[Patch]: ...


class Generators(Protocol):
    """What MR jobs need: each region's way from an MR to a synthetic CT."""

    def warm_up(self) -> None: ...

    def for_region(self, region: str | None, /) -> Callable[[Image], Image]: ...


def run_job(
    job: Job,
    engine: Engine,
    output_dir: Path,
    *,
    generators: Generators | None = None,
    summed: bool = True,
    other_inputs: Sequence[Path | None] = (),
    progress: Callable[[], None] = lambda: None,
) -> None:
    """Write all ten stacks and each image's sum, or after a failure nothing at all."""
    started = time.perf_counter()
    requests = [request for image in job.images for request in image.maps]
    for request in requests:
        with naming(job.metadata_path, request.location):
            engine.check(request.beam)
    to_ct = {image.index: _to_ct(image, generators) for image in job.images}

    slots = range(sockets.SOCKET_COUNT)
    with Staging(chain(job.files(), other_inputs)) as staging, closing(_read_ahead(job.images)) as scans:
        stacks = [staging.add(sockets.stack_path(output_dir, slot)) for slot in slots]
        sums = {image.index: staging.add(sockets.sum_path(output_dir, image.index)) for image in job.images if summed}
        for index in set(slots) - sums.keys():
            staging.remove(sockets.sum_path(output_dir, index))
        for slot in set(slots) - {request.slot for request in requests}:
            write_patch(stacks[slot], PLACEHOLDER_GRID, Patch.empty(), frames=1)  # the platform needs all ten
        for image in job.images:
            scan = next(scans)
            with naming(image.path):
                scan = to_ct[image.index](scan)
            _run_image(job, image, scan, engine, stacks, sums.get(image.index), progress)

    seconds = time.perf_counter() - started
    log.info(
        "%s: %d maps on %d image(s) in %.2f s, %.1f ms a map%s",
        *(job.task, len(requests), len(job.images), seconds, 1000 * seconds / len(requests)),
        _peak_memory(),
    )


def _peak_memory() -> str:
    """For the log, where the system tells it."""
    try:
        import resource
    except ImportError:  # Windows
        return ""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return f"; peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit >> 20} MiB"


def _to_ct(image: ImageJob, generators: Generators | None) -> Callable[[Image], Image]:
    if image.modality == "ct":
        return lambda ct: ct
    if generators is None:
        raise InputError(f"{image.path}: an MR image, but no synthetic-CT generator was loaded")
    return generators.for_region(image.region)


def _run_image(
    job: Job,
    image: ImageJob,
    ct: Image,
    engine: Engine,
    stacks: list[Path],
    sum_path: Path | None,
    progress: Callable[[], None],
) -> None:
    with naming(image.path):
        patient = engine.prepare(ct)
    beams = {request.location: request.beam for request in image.maps}
    with naming(job.metadata_path):
        engine.check_on(patient, beams)
    grid, notes = ct.grid, as_fields(stated := joined(ct, engine.made_with, beams.values()))
    log.info("Image %d: %s", image.index + 1, for_log(stated))
    total_zyx = np.zeros(grid.shape_zyx, np.float32)  # takes memory only where it is written to
    patches = engine.maps(patient, list(beams.values()), [each.cutoff_gy for each in image.maps])
    with stopping(patches), ExitStack() as files:
        frames = Counter(request.slot for request in image.maps)
        writers = {slot: files.enter_context(StackWriter(stacks[slot], grid, n, notes)) for slot, n in frames.items()}
        for request, patch in zip(image.maps, patches, strict=True):
            runs = Runs.of(patch, grid)
            writers[request.slot].append(runs)
            if sum_path:
                runs.add_to(total_zyx)
            progress()
    if sum_path:
        write_patch(sum_path, grid, Patch((0, 0, 0), total_zyx), notes=notes)


def _read(image: ImageJob) -> Image:
    return read_ct(image.path) if image.modality == "ct" else read_image(image.path)


def _read_ahead(images: list[ImageJob]) -> Generator[Image, None, None]:
    """Read each image while the one before it is in use."""
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(_read, images[0])
        for image in images[1:]:
            current, reading = reading, reader.submit(_read, image)
            yield current.result()
        yield reading.result()
