"""The JSON for beams, shared by plan files and the challenge's metadata. The metadata adds each map's output."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Generic, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from beam3r.errors import InputError
from beam3r.geometry.grid import as_vector
from beam3r.io.files import require_file
from beam3r.io.plan_keys import check_extra
from beam3r.plan.beams import Beam, Beamlet, ControlPoint

MAX_JSON_BYTES = 64 * 2**20
MAX_MAPS = 100_000
MAX_WEIGHT = 1e20  # keeps a float32 sum finite
MAX_JSON_CONTAINERS = 20 * MAX_MAPS  # a map with its own image, beam, ray and output has ten

T = TypeVar("T")
# Strict, because lax mode would read `true` as 1.
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Millimetres = Annotated[Number, Field(ge=-1e5, le=1e5)]
Position = Annotated[int, Field(ge=0)]
Items = Annotated[list[T], Field(fail_fast=True)]
Point = Annotated[Items[Millimetres], Field(min_length=3, max_length=3)]


class Entry(BaseModel):
    """A JSON object. Unknown keys are ignored, unless ignoring them would give a dose that the author did not mean."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_meaningful_extras(cls, raw: Any) -> Any:
        for key in raw.keys() - cls.model_fields.keys() if isinstance(raw, dict) else ():
            check_extra(key, raw)
        return raw


class MapEntry(Entry):
    weight: Annotated[Number, Field(ge=0, le=MAX_WEIGHT)] = 1.0


class ControlPointEntry(MapEntry):
    cp_idx: Position | None = None
    gantry_angle: Number
    mlc_left_int_mm: Items[Millimetres]
    mlc_right_int_mm: Items[Millimetres]


class BeamletEntry(MapEntry):
    beamlet_idx: Position | None = None
    energy: Annotated[Number, Field(gt=0)]
    sigma_spot_mm: Annotated[Number, Field(gt=0)] | None = None


PointT = TypeVar("PointT", bound=ControlPointEntry)
BeamletT = TypeVar("BeamletT", bound=BeamletEntry)


class Found(NamedTuple):
    """One map of a beam entry: its JSON path below that entry, the end of its data set name, and its own entry."""

    location: str
    name: str
    entry: Any
    beam: Beam


class PhotonBeamEntry(Entry, Generic[PointT]):
    beam_idx: Position | None = None
    SAD: Annotated[Millimetres, Field(gt=0)]
    iso_center: Point
    num_mlc_leaf_pairs: Annotated[int, Field(gt=0)]
    control_points: Items[PointT]

    @model_validator(mode="before")
    @classmethod
    def _refuse_moving_geometry(cls, raw: Any) -> Any:
        points = raw.get("control_points") if isinstance(raw, dict) else None
        for c, point in enumerate(points) if isinstance(points, list) else ():
            for key in "iso_center", "SAD":
                if isinstance(point, dict) and key in raw and point.get(key, raw[key]) != raw[key]:
                    raise ValueError(f"control_points[{c}].{key} differs from its beam's; start a new beam there")
        return raw

    @model_validator(mode="after")
    def _check_leaf_counts(self) -> Self:
        for c, point in enumerate(self.control_points):
            for bank in "mlc_left_int_mm", "mlc_right_int_mm":
                if (found := len(getattr(point, bank))) != self.num_mlc_leaf_pairs:
                    raise ValueError(
                        f"control_points[{c}].{bank} has {found} leaves, but num_mlc_leaf_pairs is"
                        f" {self.num_mlc_leaf_pairs}"
                    )
        return self

    def maps(self) -> Iterator[Found]:
        isocenter_mm = as_vector(self.iso_center)
        for c, point in enumerate(self.control_points):
            left_mm, right_mm = tuple(point.mlc_left_int_mm), tuple(point.mlc_right_int_mm)
            beam = ControlPoint(point.gantry_angle, isocenter_mm, self.SAD, left_mm, right_mm)
            yield Found(f"control_points[{c}]", f"CP{numbered(point.cp_idx, c):03d}", point, beam)


class RayEntry(Entry, Generic[BeamletT]):
    ray_idx: Position | None = None
    ray_source: Point
    ray_target: Point
    beamlets: Items[BeamletT]


class ProtonBeamEntry(Entry, Generic[BeamletT]):
    """Its `gantry_angle` is not read: the rays' directions differ from it by up to 0.27 degrees."""

    beam_idx: Position | None = None
    rays: Items[RayEntry[BeamletT]]

    def maps(self) -> Iterator[Found]:
        for r, ray in enumerate(self.rays):
            source_mm, target_mm = as_vector(ray.ray_source), as_vector(ray.ray_target)
            for b, beamlet in enumerate(ray.beamlets):
                beam = Beamlet(source_mm, target_mm, beamlet.energy, beamlet.sigma_spot_mm)
                name = f"R{numbered(ray.ray_idx, r)}_L{numbered(beamlet.beamlet_idx, b)}"
                yield Found(f"rays[{r}].beamlets[{b}]", name, beamlet, beam)


def numbered(index: int | None, position: int) -> int:
    """An entry's own index if it has one, or else its position in its list."""
    return position if index is None else index


def check_map_count(count: int) -> None:
    if count == 0:
        raise InputError("beams: there are no control points or beamlets")
    if count > MAX_MAPS:
        raise InputError(f"beams: {count:,} control points or beamlets are more than the limit of {MAX_MAPS:,}")


def load_json(path: Path) -> Any:
    require_file(path)
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise InputError(f"the file has {size:,} bytes; the limit for JSON is {MAX_JSON_BYTES >> 20} MiB")
    data = path.read_bytes()
    if data.count(b"{") + data.count(b"[") > MAX_JSON_CONTAINERS:  # a file of tiny ones would take gigabytes
        raise InputError(f"the file has more objects and lists than a plan at the limit of {MAX_MAPS:,} maps needs")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from error


def validate(adapter: TypeAdapter[T], raw: Any) -> T:
    """The parsed document, or the first fault with its JSON path."""
    try:
        return adapter.validate_python(raw)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        location = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        cause = {"missing": "missing", "model_type": "expected an object"}.get(fault["type"], fault["msg"])
        cause = cause.removeprefix("Value error, ").replace("Input should be", "expected")
        if fault["type"] != "missing" and not isinstance(fault["input"], dict | list):
            cause += f", got {json.dumps(fault['input']):.40}"
        raise InputError(f"{location.lstrip('.') or 'top level'}: {cause}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise InputError(f"the key {key!r:.40} has two values in one object")
    return result
