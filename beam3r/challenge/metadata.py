"""A job's beam-level metadata: which maps to compute on which image, and where each goes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from beam3r.challenge import sockets
from beam3r.errors import InputError
from beam3r.io import plan_schema, schema
from beam3r.io.files import naming
from beam3r.io.image_files import image_files
from beam3r.plan.beams import Beam, Particle
from beam3r.regions import REGIONS

SocketIndex = Annotated[int, Field(ge=0, lt=sockets.SOCKET_COUNT)]


class _OutputInfo(schema.Entry):
    output_file_idx: SocketIndex
    idx_in_output: plan_schema.Position
    minimum_cutoff: Annotated[schema.Number, Field(ge=0)]


class _ControlPoint(plan_schema.ControlPointEntry):
    output_info: _OutputInfo


class _Beamlet(plan_schema.BeamletEntry):
    output_info: _OutputInfo


class _Image(schema.Entry):
    image_file_idx: SocketIndex
    anatomical_region: Any = None  # matters only to regional generators, which say so if they miss it


class _PhotonImage(plan_schema.PhotonPlanEntry[_ControlPoint], _Image):
    pass


class _ProtonImage(plan_schema.ProtonEntry, _Image):
    beams: schema.Items[plan_schema.ProtonBeamEntry[_Beamlet]]


_METADATA: dict[Particle, TypeAdapter[Any]] = {
    "photon": TypeAdapter(schema.Items[_PhotonImage]),
    "proton": TypeAdapter(schema.Items[_ProtonImage]),
}


@dataclass(frozen=True)
class MapRequest:
    """One dose map. `location` is its JSON path, and `frame` its position in output stack `slot`."""

    location: str
    beam: Beam
    image: int
    slot: int
    frame: int
    cutoff_gy: float


@dataclass(frozen=True)
class ImageJob:
    """The maps of one image socket, ordered so that every stack receives its frames in turn."""

    index: int
    path: Path
    modality: sockets.Modality
    region: str | None
    maps: list[MapRequest]


@dataclass(frozen=True)
class Job:
    particle: Particle
    metadata_path: Path
    images: list[ImageJob]

    @property
    def has_mr(self) -> bool:
        return any(image.modality == "mri" for image in self.images)

    @property
    def task(self) -> str:
        return f"{self.particle}-{'mri' if self.has_mr else 'ct'}"

    def files(self) -> Iterator[Path]:
        yield self.metadata_path
        yield from image_files(*(image.path for image in self.images))

    @property
    def map_count(self) -> int:
        return sum(len(image.maps) for image in self.images)


def read_job(input_dir: Path) -> Job:
    """Detect the task and validate its metadata. Only sockets that it names are looked at: the rest hold dummies."""
    particle = sockets.detect_particle(input_dir)
    path = sockets.metadata_path(input_dir, particle)
    with naming(path):
        entries = schema.validate(_METADATA[particle], schema.load_json(path), lenient=True)  # it may gain keys
        requests = _requests(entries)
        plan_schema.check_map_count(len(requests))
        stacks = {slot: iter(stack) for slot, stack in _stacks(requests).items()}
    # This keeps the file's order wherever the frames allow, and with it the beamlets of one ray together.
    by_image = defaultdict(list)
    for request in requests:
        by_image[request.image].append(next(stacks[request.slot]))
    regions = {entry.image_file_idx: REGIONS.get(str(entry.anatomical_region).lower()) for entry in entries}
    images = [
        ImageJob(index, *sockets.find_image(input_dir, index), regions[index], maps) for index, maps in by_image.items()
    ]
    return Job(particle, path, images)


def _requests(entries: list[Any]) -> list[MapRequest]:
    requests = []
    for i, image in enumerate(entries):
        for b, beam in enumerate(image.beams):
            for found in beam.maps():
                info = found.entry.output_info
                output = info.output_file_idx, info.idx_in_output, info.minimum_cutoff
                location = f"[{i}].beams[{b}].{found.location}"
                requests.append(MapRequest(location, found.beam, image.image_file_idx, *output))
    return requests


def _stacks(requests: list[MapRequest]) -> dict[int, list[MapRequest]]:
    """Each slot's maps in frame order. They must share an image and fill the stack without gaps."""
    stacks: dict[int, list[MapRequest]] = defaultdict(list)
    for request in sorted(requests, key=lambda request: request.frame):
        stack = stacks[request.slot]
        where, output = f"{request.location}.output_info", f"output_file_idx {request.slot}"
        if stack and stack[0].image != request.image:
            raise InputError(f"{where}: {output} gets maps of both image_file_idx {stack[0].image} and {request.image}")
        if request.frame < len(stack):
            raise InputError(f"{where}: idx_in_output {request.frame} of {output} is also used by {stack[-1].location}")
        if request.frame > len(stack):
            raise InputError(f"{where}: idx_in_output is {request.frame}, but no map has {len(stack)} in {output}")
        stack.append(request)
    return stacks
