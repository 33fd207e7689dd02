"""A plan as beam's-eye views: one for each control point, or for each direction that proton beamlets come from.

Across the beam, u runs along an unturned collimator's leaf travel and v towards the gantry, in mm from the centre.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse, spatial

from beam3r.errors import InputError
from beam3r.evaluation.depth_dose import depth_dose, idd_distance, sampling
from beam3r.geometry.frames import HEAD_FIRST_SUPINE, beam_axes, collimator_turn, gantry_and_couch_deg_of
from beam3r.geometry.grid import Image, Vector
from beam3r.io.files import naming
from beam3r.machine import Linac, Machine, challenge_machine, check_beam
from beam3r.plan.beams import Beamlet, ControlPoint, PlannedBeam, positioned
from beam3r.report.layers import Json

MAX_VIEWS = 2000
MAX_INTEGRATED_DIRECTIONS = 24  # more make an arc, whose sum has no depth dose worth integrating
SAME_FIELD_DEG = 1.0  # the rays of one proton field differ by up to half of this
DIRECTION_STEPS = 8  # to that angle; rounding to them bounds the pairs of rays to compare


def describe_fields(
    plan: Sequence[PlannedBeam], machine: Machine | None = None, scanned: str | None = None
) -> list[Json]:
    """`scanned` is the image's patient position. Without a machine, only the challenge's leaves are assumed."""
    if len({planned.beam.particle for planned in plan}) != 1:
        raise InputError("beams: a plan needs at least one beam, and all of one particle")
    is_assumed, machine = machine is None, machine or challenge_machine(plan[0].beam.particle)
    points, beamlets = [], []
    for planned in plan:
        with naming(planned.name):
            if isinstance(beam := positioned(planned.beam, scanned), ControlPoint):
                claims = tuple(claim for claim in beam.claims if claim.kind == "jaw_mm")
                check_beam(machine, replace(beam, couch_deg=0.0, claims=claims) if is_assumed else beam)
                points.append((planned.name, beam, planned.weight))
            else:
                check_beam(machine, beam)
                beamlets.append((beam, planned.weight))
    if isinstance(machine, Linac):
        return [_aperture(machine, *point) for point in points[:: math.ceil(len(points) / MAX_VIEWS)]]
    views = map(_spots, _by_direction(beamlets))
    return sorted(views, key=lambda view: (view["gantry_deg"] + SAME_FIELD_DEG / 2) % 360)


def cardinal_fields(centre_mm: Vector) -> list[Json]:
    """Views for a dose that came without its plan."""
    return [_view(centre_mm, (0, 0), gantry_deg) | {"origin": "the dose maximum"} for gantry_deg in (0, 90, 180, 270)]


def add_integrated_depth_doses(fields: list[Json], doses: Mapping[str, Image]) -> None:
    """Give each field the doses summed across its direction, in Gy cm2. They share a grid."""
    directions = {tuple(field["axes"][0]) for field in fields}
    if len(directions) > MAX_INTEGRATED_DIRECTIONS:
        return
    grid = doses["dose"].grid
    slice_axis, step_mm = sampling(grid)
    sample_cm2 = step_mm * grid.spacing_xyz_mm[slice_axis] / 100
    middle_mm = grid.to_mm((np.array(grid.shape_zyx[::-1]) - 1) / 2)
    for direction in directions:
        curves = {role: depth_dose(dose.values_zyx, grid, direction) * sample_cm2 for role, dose in doses.items()}
        shared: Json = {role: [float(f"{value:.4g}") for value in curve] for role, curve in curves.items()}
        if "reference" in curves and curves["reference"].any():
            shared["distance_percent"] = 100 * idd_distance(curves["reference"], curves["dose"])
        for field in fields:
            if tuple(field["axes"][0]) == direction:
                first_mm = (middle_mm - field["centre_mm"]) @ direction - step_mm * (len(curves["dose"]) - 1) / 2
                field["integrated"] = shared | {"first_mm": first_mm, "step_mm": step_mm}


def _view(
    centre_mm: Sequence[float],
    probe_uv_mm: Sequence[float],
    gantry_deg: float,
    collimator_deg: float = 0.0,
    couch_deg: float = 0.0,
    position: str | None = None,
) -> Json:
    """The depth dose starts out along the ray through the probe."""
    _, right, up = axes = beam_axes(gantry_deg, 0.0, couch_deg, position)
    turns = {"Collimator": collimator_deg, "Couch": couch_deg}
    setup = [f"{name} {round(deg, 1) % 360:g}°" for name, deg in turns.items() if round(deg, 1) % 360]
    return {
        "gantry_deg": gantry_deg % 360,
        "setup": setup + [position] * (position not in (None, HEAD_FIRST_SUPINE)),
        "axes": axes.tolist(),
        "sides": "".join(map(_side, (-right, right, up, -up))),
        "centre_mm": list(centre_mm),
        "probe_uv_mm": list(probe_uv_mm),
    }


def _side(direction: np.ndarray) -> str:
    """The side of the patient to which it mostly points."""
    axis = abs(direction).argmax()
    return ("LPS" if direction[axis] > 0 else "RAI")[axis]


def _aperture(machine: Linac, name: str, point: ControlPoint, weight: float) -> Json:
    openings_mm, leaves_to_uv = machine.openings_mm(point), collimator_turn(point.collimator_deg)
    probe_uv_mm = (0.0, 0.0)
    if len(openings_mm):  # the central axis may be blocked; take the open point that is nearest the aperture's centroid
        left, right, lower, upper = openings_mm.T
        middles = np.c_[left + right, lower + upper] / 2
        centroid = np.average(middles, 0, right - left)
        inset = np.minimum((right - left) / 2, machine.leaf_width_mm)
        nearest = np.clip(centroid, np.c_[left + inset, lower], np.c_[right - inset, upper])
        probe_uv_mm = (nearest[np.linalg.norm(nearest - centroid, axis=1).argmin()] @ leaves_to_uv).tolist()
    setup = point.gantry_deg, point.collimator_deg, point.couch_deg, point.patient_position
    return _view(point.isocenter_mm, probe_uv_mm, *setup) | {
        "origin": "the isocentre",
        "caption": f"{name} · {machine.area_cm2(point):.4g} cm² · {weight:.4g} \N{MULTIPLICATION SIGN} 10⁷ photons/cm²",
        "source_distance_mm": point.sad_mm,
        "openings_mm": openings_mm.round(2).tolist(),
        "leaves_to_uv": leaves_to_uv.tolist(),
    }


def _by_direction(beamlets: list[tuple[Beamlet, float]]) -> list[list[tuple[Beamlet, float]]]:
    """A ray belongs to the field of any other that is nearly parallel to it, so a diverging field stays whole."""
    same_rad = math.radians(SAME_FIELD_DEG)
    rounded = np.rint(np.array([beamlet.direction for beamlet, _ in beamlets]) * DIRECTION_STEPS / same_rad)
    directions, direction_of = np.unique(rounded, axis=0, return_inverse=True)
    pairs = spatial.KDTree(directions).query_pairs(DIRECTION_STEPS, output_type="ndarray")
    links = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(directions),) * 2)
    _, field_of = sparse.csgraph.connected_components(links, directed=False)
    fields = defaultdict(list)
    for entry, number in zip(beamlets, field_of[direction_of.ravel()], strict=True):
        fields[number].append(entry)
    return list(fields.values())


def _spots(field: list[tuple[Beamlet, float]]) -> Json:
    """Beamlets with one target make one spot: u, v and their summed weight."""
    weights: dict[Vector, float] = defaultdict(float)
    for beamlet, weight in field:
        weights[beamlet.target_mm] += weight
    direction = np.mean([beamlet.direction for beamlet, _ in field], axis=0)
    gantry_deg, couch_deg = (
        round(deg, 2) for deg in gantry_and_couch_deg_of(direction, math.radians(SAME_FIELD_DEG / 2))
    )
    centre_mm = np.mean(list(weights), axis=0)
    uv_mm = (np.array(list(weights)) - centre_mm) @ beam_axes(gantry_deg, couch_deg=couch_deg)[1:].T
    energies_mev = sorted({beamlet.energy_mev for beamlet, _ in field})
    energies = f"{energies_mev[0]:.4g}" + f" to {energies_mev[-1]:.4g}" * (len(energies_mev) > 1)
    count, protons = f"{len(field):,} beamlet{'s' * (len(field) > 1)}", f"{sum(weights.values()):.4g}"
    probe_uv_mm = uv_mm[np.linalg.norm(uv_mm, axis=1).argmin()].tolist()
    return _view(centre_mm.tolist(), probe_uv_mm, gantry_deg, couch_deg=couch_deg) | {
        "origin": "the spots' centre",
        "caption": f"{count} · {energies} MeV · {protons} \N{MULTIPLICATION SIGN} 10⁶ protons",
        "spots": [[*uv, weight] for uv, weight in zip(uv_mm.round(2).tolist(), weights.values(), strict=True)],
    }
