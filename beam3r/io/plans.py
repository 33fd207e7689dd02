"""Plan files: the DoseRAD2026 data set's JSON, with an optional weight on each control point or beamlet."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from beam3r.errors import InputError
from beam3r.geometry.frames import gantry_and_couch_deg_of
from beam3r.io import plan_schema, schema
from beam3r.io.files import Staging, naming, writing
from beam3r.plan.beams import Beam, ControlPoint, PlannedBeam


class _JobImage(schema.Entry):
    """One image's entry in a job's metadata is a plan too."""

    image_file_idx: Any = None
    anatomical_region: Any = None


class _PhotonPlan(plan_schema.PhotonPlanEntry[plan_schema.ControlPointEntry], _JobImage):
    pass


class _ProtonPlan(plan_schema.ProtonEntry, _JobImage):
    beams: schema.Items[plan_schema.ProtonBeamEntry[plan_schema.BeamletEntry]]


_PLANS: dict[str, TypeAdapter[Any]] = {"control_points": TypeAdapter(_PhotonPlan), "rays": TypeAdapter(_ProtonPlan)}


def read_plan(path: Path | str) -> list[PlannedBeam]:
    """The control points or beamlets of a plan, in the file's order."""
    return list(read_plan_by_location(Path(path)).values())


def read_plan_by_location(path: Path) -> dict[str, PlannedBeam]:
    """As `read_plan`, keyed by JSON path, so that a later refusal can point into the file."""
    planned: dict[str, PlannedBeam] = {}
    first_use: dict[str, str] = {}
    with naming(path):
        raw = schema.load_json(path)
        for b, entry in enumerate(schema.validate(_PLANS[_kind(raw)], raw).beams):
            for found in entry.maps():
                location = f"beams[{b}].{found.location}"
                name = f"Dose_B{plan_schema.numbered(entry.beam_idx, b)}_{found.name}"
                if first_use.setdefault(name, location) != location:
                    raise InputError(f"{location}: has the same indices as {first_use[name]}; both would be {name}")
                planned[location] = PlannedBeam(name, found.beam, found.entry.weight)
        plan_schema.check_map_count(len(planned))
    return planned


def write_plan(path: Path | str, beams: Sequence[Beam], weights: Sequence[float] | None = None) -> None:
    """Write one beam entry for each beam, so that the i-th is named Dose_B{i}_CP000 or Dose_B{i}_R0_L0."""
    if len({beam.particle for beam in beams}) != 1:
        raise InputError(f"{path}: a plan needs at least one beam, and all of one particle")
    keys = [{}] * len(beams) if weights is None else [{"weight": weight} for weight in weights]
    entries = (beam_entry(beam, **own) for beam, own in zip(beams, keys, strict=True))
    lines = (json.dumps({"beam_idx": i, **entry}, default=float) for i, entry in enumerate(entries))  # NumPy's too
    with Staging() as staging, writing(Path(path)):
        staging.add(Path(path)).write_text('{"beams": [\n' + ",\n".join(lines) + "\n]}\n", "utf-8")


def _kind(raw: Any) -> str:
    """Which of the two list keys the plan's beams use."""
    if not isinstance(raw, dict) or not isinstance(raw.get("beams"), list):
        raise InputError("beams: expected a JSON object with a list of beams under this key")
    kinds = {key for key in _PLANS for beam in raw["beams"] if isinstance(beam, dict) and key in beam}
    if len(kinds) > 1:
        raise InputError("beams: the plan mixes control_points (photons) and rays (protons); use one plan for each")
    if not kinds:
        raise InputError("beams: no beam has control_points (photons) or rays (protons)")
    return kinds.pop()


def beam_entry(beam: Beam, **map_keys: Any) -> dict[str, Any]:
    """One entry of a plan's `beams`. `map_keys` go on its control point or beamlet."""
    entry = _bare_entry(beam)
    (entry.get("control_points") or entry["rays"][0]["beamlets"])[0].update(map_keys)
    return entry


def _bare_entry(beam: Beam) -> dict[str, Any]:
    if isinstance(beam, ControlPoint):
        point = {
            "cp_idx": 0,
            "gantry_angle": beam.gantry_deg,
            "mlc_left_int_mm": list(beam.left_mm),
            "mlc_right_int_mm": list(beam.right_mm),
        }
        turns = {
            "collimator_angle": beam.collimator_deg,
            "couch_angle": beam.couch_deg,
            "patient_position": beam.patient_position,
        }
        return {
            "SAD": beam.sad_mm,
            "iso_center": list(beam.isocenter_mm),
            **{key: value for key, value in turns.items() if value},
            "num_mlc_leaf_pairs": len(beam.left_mm),
            "control_points": [point],
        }
    beamlet = {"beamlet_idx": 0, "energy": beam.energy_mev}
    if beam.sigma_spot_mm is not None:
        beamlet["sigma_spot_mm"] = beam.sigma_spot_mm
    ray = {"ray_idx": 0, "ray_source": list(beam.source_mm), "ray_target": list(beam.target_mm), "beamlets": [beamlet]}
    return {"gantry_angle": gantry_and_couch_deg_of(beam.direction)[0], "rays": [ray]}
