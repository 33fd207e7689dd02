"""The JSON for beams, shared by plan files and the challenge's metadata.

Fields of type Any are the data set's keys that have no bearing on dose.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from beam3r.errors import InputError
from beam3r.geometry.frames import HEAD_FIRST_SUPINE, POSITIONS
from beam3r.geometry.grid import as_vector
from beam3r.io import plan_keys, schema
from beam3r.io.schema import Items, Number
from beam3r.plan.beams import Beam, Beamlet, Claim, ControlPoint, Particle

MAX_WEIGHT = 1e20  # keeps a float32 sum finite
SETUP_DEFAULTS = {"collimator_angle": 0.0, "couch_angle": 0.0, "patient_position": HEAD_FIRST_SUPINE}

Millimetres = Annotated[Number, Field(ge=-1e5, le=1e5)]
Position = Annotated[int, Field(ge=0)]
Point = Annotated[Items[Millimetres], Field(min_length=3, max_length=3)]
Weight = Annotated[Number, Field(ge=0, le=MAX_WEIGHT)]


def _patient_position(stated: str | None) -> str | None:
    if (position := (stated or "").strip().upper()) and position not in POSITIONS:
        raise ValueError(f"expected one of {', '.join(POSITIONS)}")
    return position or None


class _PlanEntry(schema.Entry):
    plan_particle: ClassVar[Particle]

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, *plan_keys.fixed_keys(cls.plan_particle)]

    @classmethod
    def accepts_extra(cls, key: str, raw: dict[str, Any]) -> bool:
        return plan_keys.is_fixed(cls.plan_particle, key, raw)


class PhotonEntry(_PlanEntry):
    """Any level of a photon plan may repeat the beam's geometry."""

    model_config = ConfigDict(extra="allow")  # for `claims`
    plan_particle = "photon"

    SAD: Number | None = None
    iso_center: Point | None = None
    collimator_angle: Number | None = None
    couch_angle: Number | None = None
    patient_position: Annotated[str | None, AfterValidator(_patient_position)] = None

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, raw: Any) -> Any:
        return plan_keys.respelled(raw) if isinstance(raw, dict) else raw

    @property
    def claims(self) -> tuple[Claim, ...]:
        return tuple(plan_keys.claims(self.model_extra or {}))

    def require_same_geometry(self, name: str, entries: Iterable["PhotonEntry"], cause: str) -> None:
        for index, entry in enumerate(entries):
            for key in "iso_center", "SAD", *SETUP_DEFAULTS:
                if not _agree(key, getattr(self, key), getattr(entry, key)):
                    raise ValueError(f"{name}[{index}].{key} {cause}")


def _agree(key: str, own: Any, other: Any) -> bool:
    return own is None or other is None or own == other or (key.endswith("_angle") and (own - other) % 360 == 0)


class ProtonEntry(_PlanEntry):
    """The rays alone give the geometry, so any level of a proton plan may say where they aim."""

    plan_particle = "proton"

    SAD: Any = None
    iso_center: Any = None


class ControlPointEntry(PhotonEntry):
    cp_idx: Position | None = None
    cp_uuid: Any = None
    output_info: Any = None
    weight: Weight = 1.0
    gantry_angle: Number
    mlc_left_int_mm: Items[Millimetres]
    mlc_right_int_mm: Items[Millimetres]


class BeamletEntry(ProtonEntry):
    beamlet_idx: Position | None = None
    beamlet_uuid: Any = None
    output_info: Any = None
    weight: Weight = 1.0
    energy: Annotated[Number, Field(gt=0)]
    sigma_spot_mm: Annotated[Number, Field(gt=0)] | None = None


class Found(NamedTuple):
    """One map of a beam entry: its JSON path below that entry, the end of its data set name, and its own entry."""

    location: str
    name: str
    entry: Any
    beam: Beam


class PhotonBeamEntry[PointT: ControlPointEntry](PhotonEntry):
    beam_idx: Position | None = None
    SAD: Annotated[Millimetres, Field(gt=0)]
    iso_center: Point
    num_mlc_leaf_pairs: Annotated[int, Field(gt=0)]
    control_points: Items[PointT]
    _plan_claims: tuple[Claim, ...] = ()

    @model_validator(mode="after")
    def _check_control_points(self) -> Self:
        for c, point in enumerate(self.control_points):
            for bank in "mlc_left_int_mm", "mlc_right_int_mm":
                if (found := len(getattr(point, bank))) != self.num_mlc_leaf_pairs:
                    raise ValueError(
                        f"control_points[{c}].{bank} has {found} leaves, but num_mlc_leaf_pairs is"
                        f" {self.num_mlc_leaf_pairs}"
                    )
        return self

    def maps(self) -> Iterator[Found]:
        isocenter_mm, claims = as_vector(self.iso_center), self._plan_claims + self.claims
        for c, point in enumerate(self.control_points):
            beam = ControlPoint(
                point.gantry_angle,
                isocenter_mm,
                self.SAD,
                tuple(point.mlc_left_int_mm),
                tuple(point.mlc_right_int_mm),
                self.collimator_angle or 0.0,
                self.couch_angle or 0.0,
                self.patient_position or point.patient_position,
                claims=claims + point.claims,
            )
            yield Found(f"control_points[{c}]", f"CP{numbered(point.cp_idx, c):03d}", point, beam)


class PhotonPlanEntry[PointT: ControlPointEntry](PhotonEntry):
    """Its beams inherit what it states. A control point can only repeat its beam's setup."""

    beams: Items[PhotonBeamEntry[PointT]]

    @model_validator(mode="after")
    def _hand_down(self) -> Self:
        self.require_same_geometry("beams", self.beams, "differs from the plan's; give it on the beams alone")
        stated = {key: value for key in SETUP_DEFAULTS if (value := getattr(self, key)) is not None}
        for b, beam in enumerate(self.beams):
            self.beams[b] = beam = beam.model_copy(update=stated)
            beam._plan_claims = self.claims
            defaults = {key: value for key, value in SETUP_DEFAULTS.items() if getattr(beam, key) is None}
            beam.model_copy(update=defaults).require_same_geometry(
                f"beams[{b}].control_points", beam.control_points, "differs from its beam's; start a new beam there"
            )
        return self


class RayEntry[BeamletT: BeamletEntry](ProtonEntry):
    ray_idx: Position | None = None
    ray_source: Point
    ray_target: Point
    beamlets: Items[BeamletT]


class ProtonBeamEntry[BeamletT: BeamletEntry](ProtonEntry):
    beam_idx: Position | None = None
    gantry_angle: Any = None  # the data set's rays differ from it by up to 0.27 degrees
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
    if count > schema.MAX_MAPS:
        raise InputError(f"beams: {count:,} control points or beamlets are more than the limit of {schema.MAX_MAPS:,}")
