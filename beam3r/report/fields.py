"""A plan as beam's-eye views: one for each control point, or for each direction that proton beamlets come from.

Across the beam, u runs along leaf travel and v along z, in millimetres from the view's centre.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from beam3r.errors import InputError
from beam3r.evaluation.depth_dose import depth_dose, idd_distance
from beam3r.geometry.grid import Image, Vector
from beam3r.io.files import naming
from beam3r.machine import Linac, Machine, challenge_machine, check_beam
from beam3r.plan.beams import Beamlet, ControlPoint, PlannedBeam
from beam3r.report.layers import Json

MAX_VIEWS = 2000
MAX_INTEGRATED_DIRECTIONS = 24  # more make an arc, whose sum has no depth dose worth integrating
SAME_FIELD_DEG = 1.0  # the rays of one proton field differ by up to half of this


def describe_fields(plan: Sequence[PlannedBeam], machine: Machine | None = None) -> list[Json]:
    if len({planned.beam.particle for planned in plan}) != 1:
        raise InputError("beams: a plan needs at least one beam, and all of one particle")
    machine = machine or challenge_machine(plan[0].beam.particle)
    points, beamlets = [], []
    for planned in plan:
        with naming(planned.name):
            check_beam(machine, planned.beam)
            if isinstance(planned.beam, ControlPoint):
                points.append((planned.name, planned.beam, planned.weight))
            else:
                beamlets.append((planned.beam, planned.weight))
    if isinstance(machine, Linac):
        return [_aperture(machine, *point) for point in points[:: math.ceil(len(points) / MAX_VIEWS)]]
    return [_spots(field) for field in _by_direction(beamlets)]


def cardinal_fields(centre_mm: Vector) -> list[Json]:
    """Views for a dose that came without its plan."""
    return [_view(gantry_deg, centre_mm, (0, 0)) | {"origin": "the dose maximum"} for gantry_deg in (0, 90, 180, 270)]


def add_integrated_depth_doses(fields: list[Json], doses: Mapping[str, Image]) -> None:
    """Give each field the doses summed across its direction, in Gy cm2. They share a grid, which must not be tilted."""
    directions = {tuple(field["direction_xy"]) for field in fields}
    if len(directions) > MAX_INTEGRATED_DIRECTIONS:
        return
    grid = doses["dose"].grid
    slice_axis = int(np.abs(grid.axes[2]).argmax())
    step_mm = float(np.delete(grid.spacing_xyz_mm, slice_axis).max())
    sample_cm2 = step_mm * grid.spacing_xyz_mm[slice_axis] / 100
    middle_mm = grid.to_mm((np.array(grid.shape_zyx[::-1]) - 1) / 2)
    for direction in directions:
        curves = {role: depth_dose(dose.values_zyx, grid, direction) * sample_cm2 for role, dose in doses.items()}
        if np.isnan(curves["dose"]).any():
            continue
        shared: Json = {role: [float(f"{value:.4g}") for value in curve] for role, curve in curves.items()}
        if "reference" in curves and curves["reference"].any():
            shared["distance_percent"] = 100 * idd_distance(curves["reference"], curves["dose"])
        for field in fields:
            if tuple(field["direction_xy"]) == direction:
                first_mm = (middle_mm - field["centre_mm"])[:2] @ direction - step_mm * (len(curves["dose"]) - 1) / 2
                field["integrated"] = shared | {"first_mm": first_mm, "step_mm": step_mm}


def _view(gantry_deg: float, centre_mm: Sequence[float], probe_uv_mm: Sequence[float]) -> Json:
    """The depth dose starts out along the ray through the probe."""
    angle = math.radians(gantry_deg % 360)
    return {
        "gantry_deg": gantry_deg % 360,
        "direction_xy": [-math.sin(angle), math.cos(angle)],
        "centre_mm": list(centre_mm),
        "probe_uv_mm": list(probe_uv_mm),
    }


def _aperture(machine: Linac, name: str, point: ControlPoint, weight: float) -> Json:
    openings_mm = machine.openings_mm(point)
    probe_uv_mm = (0.0, 0.0)
    if len(openings_mm):  # the central axis may be blocked; take the open point that is nearest the aperture's centroid
        left, right, lower, upper = openings_mm.T
        middles = np.c_[left + right, lower + upper] / 2
        centroid = np.average(middles, 0, right - left)
        inset = np.minimum((right - left) / 2, machine.leaf_width_mm)
        nearest = np.clip(centroid, np.c_[left + inset, lower], np.c_[right - inset, upper])
        probe_uv_mm = nearest[np.linalg.norm(nearest - centroid, axis=1).argmin()].tolist()
    return _view(point.gantry_deg, point.isocenter_mm, probe_uv_mm) | {
        "origin": "the isocentre",
        "caption": f"{name} · {machine.area_cm2(point):.4g} cm² · {weight:.4g} \N{MULTIPLICATION SIGN} 10⁷ photons/cm²",
        "source_distance_mm": point.sad_mm,
        "openings_mm": openings_mm.round(2).tolist(),
    }


def _by_direction(beamlets: list[tuple[Beamlet, float]]) -> list[list[tuple[Beamlet, float]]]:
    fields: list[list[tuple[Beamlet, float]]] = []
    for entry in sorted(beamlets, key=lambda entry: _gantry_deg(entry[0])):
        if not fields or _gantry_deg(entry[0]) - _gantry_deg(fields[-1][0][0]) > SAME_FIELD_DEG:
            fields.append([])
        fields[-1].append(entry)
    return fields


def _gantry_deg(beamlet: Beamlet) -> float:
    """From -0.5 degrees up, so that a field at 0 degrees stays in one piece."""
    x, y = beamlet.direction_xy
    return (math.degrees(math.atan2(-x, y)) + SAME_FIELD_DEG / 2) % 360 - SAME_FIELD_DEG / 2


def _spots(field: list[tuple[Beamlet, float]]) -> Json:
    """Beamlets with one target make one spot: u, v and their summed weight."""
    weights: dict[Vector, float] = defaultdict(float)
    for beamlet, weight in field:
        weights[beamlet.target_mm] += weight
    gantry_deg = round(float(np.mean([_gantry_deg(beamlet) for beamlet, _ in field])), 2)
    angle, centre_mm = math.radians(gantry_deg), np.mean(list(weights), axis=0)
    uv_mm = (np.array(list(weights)) - centre_mm) @ np.array([[math.cos(angle), math.sin(angle), 0], [0, 0, 1]]).T
    energies_mev = sorted({beamlet.energy_mev for beamlet, _ in field})
    energies = f"{energies_mev[0]:.4g}" + f" to {energies_mev[-1]:.4g}" * (len(energies_mev) > 1)
    count, protons = f"{len(field):,} beamlet{'s' * (len(field) > 1)}", f"{sum(weights.values()):.4g}"
    return _view(gantry_deg, centre_mm.tolist(), uv_mm[np.linalg.norm(uv_mm, axis=1).argmin()].tolist()) | {
        "origin": "the spots' centre",
        "caption": f"{count} · {energies} MeV · {protons} \N{MULTIPLICATION SIGN} 10⁶ protons",
        "spots": [[*uv, weight] for uv, weight in zip(uv_mm.round(2).tolist(), weights.values(), strict=True)],
    }
