"""Couch angles, patient positions and rays out of the axial plane, against geometry worked out by hand."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from beam3r.engine import DoseEngine, Patient
from beam3r.engine.patient import TURNS_KEPT
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.cases import CaseFolder
from beam3r.io.images import write_image
from beam3r.io.plans import write_plan
from beam3r.machine import challenge_machine
from beam3r.plan.beams import Beamlet
from beam3r.simulation.sources import primaries
from beam3r.training.labels import Scorer, find_labels

LEFT, POSTERIOR, HEAD = np.eye(3)
RIGHT, ANTERIOR, FEET = -np.eye(3)
# The patient's sides that face the room's +X, +Y and +Z of IEC 61217: right as one faces the gantry, the gantry, up.
FACING = {
    "HFS": (LEFT, HEAD, ANTERIOR),
    "HFP": (RIGHT, HEAD, POSTERIOR),
    "FFS": (RIGHT, FEET, ANTERIOR),
    "FFP": (LEFT, FEET, POSTERIOR),
    "HFDL": (ANTERIOR, HEAD, RIGHT),
    "HFDR": (POSTERIOR, HEAD, LEFT),
    "FFDL": (POSTERIOR, FEET, RIGHT),
    "FFDR": (ANTERIOR, FEET, LEFT),
}
MIDDLE_MM = (11.0, -23.0, 37.0)
SPACING_MM = {"photon": (2.0, 2.0, 2.0), "proton": (1.0, 1.0, 3.0)}
both = pytest.mark.parametrize("particle", SPACING_MM)


@pytest.fixture(scope="module")
def no_field(shipped):
    machine = replace(shipped["photon"].machine, field_z_tesla=0.0)
    return shipped | {"photon": DoseEngine.load("photon", device="cpu", machine=machine)}


def offsets_mm(grid):
    return grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1)) - MIDDLE_MM


def ball(spacing_mm=(2.0, 2.0, 2.0), size_mm=(84, 84, 84), lung=False):
    count = np.rint(np.divide(size_mm, spacing_mm)).astype(int)
    grid = Grid(tuple(count[::-1].tolist()), spacing_mm, tuple(MIDDLE_MM - (count - 1) / 2 * spacing_mm))
    hu = 1024 * np.clip((39 - np.linalg.norm(offsets_mm(grid), axis=-1)) / 3, 0, 1) - 1024
    hu -= lung * 700 * np.clip((14 - np.linalg.norm(offsets_mm(grid) - (6, -9, 4), axis=-1)) / 3, 0, 1)
    return Image(grid, np.rint(hu).astype(np.int16))


def doses(engine, ct, beams):
    return [patch.expand(ct.grid) for patch in engine.maps(engine.prepare(ct), beams)]


def centroid_mm(dose, grid):
    return np.tensordot(dose, offsets_mm(grid), 3) / dose.sum(dtype=float)


def rms(found, expected):
    return np.sqrt(np.mean((found - expected)[expected > 0.1 * expected.max()] ** 2)) / expected.max()


def ray(direction, aside_mm=(0, 0, 0), energy_mev=70.0):
    target_mm = np.add(MIDDLE_MM, aside_mm)
    return Beamlet(target_mm - 1000 * np.divide(direction, np.linalg.norm(direction)), target_mm, energy_mev)


def assert_lies_as(engine, point, source_side, x_side, y_side):
    """`point` is open at 6 to 18 mm along the collimator's X, and 5 to 10 mm along its Y."""
    ct = ball()
    (dose,) = doses(engine, ct, [point])
    core = dose * (dose > 0.3 * dose.max())
    assert centroid_mm(core, ct.grid) @ np.transpose([x_side, y_side]) == pytest.approx([12, 7.5], abs=1.5)
    depth_mm = -offsets_mm(ct.grid) @ source_side
    assert dose[abs(depth_mm + 18) < 2].max() > 1.1 * dose[abs(depth_mm - 18) < 2].max()
    rows = primaries(point, engine.machine, np.array([[0.5, 0.5, 0.5]]))[0]
    np.testing.assert_allclose(rows[:3] - MIDDLE_MM, 1000 * source_side, atol=1e-3)
    np.testing.assert_allclose(rows[:3] + rows[3:6] - MIDDLE_MM, 12 * x_side + 7.5 * y_side, atol=1e-3)


@pytest.mark.parametrize("position", FACING)
def test_each_position_has_its_entry_side_and_leaf_sides(shipped, aim, position):
    x, y, z = FACING[position]
    above, beside = (
        replace(aim("photon", deg, MIDDLE_MM, tips_mm=(6, 18), pairs=[41]), patient_position=position)
        for deg in (0, 90)
    )
    assert_lies_as(shipped["photon"], above, z, x, y)
    assert_lies_as(shipped["photon"], beside, x, -z, y)


@pytest.mark.parametrize("position", FACING)
def test_the_field_stays_in_the_room(shipped, aim, position):
    """An electron that flies down through a field towards the gantry feels -e (-Z x Y), which is along -X."""
    ct, (x, y, _) = ball(), FACING[position]
    point = replace(aim("photon", 0, MIDDLE_MM, tips_mm=(-5, 5), pairs=[39, 40]), patient_position=position)
    drift_mm = centroid_mm(doses(shipped["photon"], ct, [point])[0], ct.grid)
    assert drift_mm @ x < -0.3 and abs(drift_mm @ y) < 0.1


@pytest.mark.parametrize(
    ("position", "gantry_deg", "couch_deg", "sides"),
    [
        # Seen from above the couch turns anticlockwise, so at 90 degrees the end that was at the gantry points to -X.
        ("HFS", 90, 90, (FEET, POSTERIOR, LEFT)),
        ("HFS", 90, 270, (HEAD, POSTERIOR, RIGHT)),
        ("FFP", 90, 90, (HEAD, ANTERIOR, LEFT)),
        ("HFS", 90, 30, (0.75**0.5 * LEFT + 0.5 * FEET, POSTERIOR, 0.75**0.5 * HEAD + 0.5 * LEFT)),
        ("HFDL", 0, 30, (RIGHT, 0.75**0.5 * ANTERIOR + 0.5 * FEET, 0.75**0.5 * HEAD + 0.5 * ANTERIOR)),
    ],
)
def test_the_couch_turns_as_iec_61217_says(no_field, aim, position, gantry_deg, couch_deg, sides):
    point = aim("photon", gantry_deg, MIDDLE_MM, tips_mm=(6, 18), pairs=[41])
    assert_lies_as(no_field["photon"], replace(point, couch_deg=couch_deg, patient_position=position), *sides)


@pytest.mark.parametrize("direction", [(0, 0, -1), (1, 0, 0.01), (3, -1, 2), (-1, 4, -2), (0, 1, 1)])
def test_a_ray_in_any_direction_stops_where_an_axial_one_does(shipped, direction):
    ct, unit = ball(SPACING_MM["proton"]), np.divide(direction, np.linalg.norm(direction))
    axial, turned = doses(shipped["proton"], ct, [ray(LEFT), ray(direction)])
    np.testing.assert_allclose(centroid_mm(turned, ct.grid), centroid_mm(axial, ct.grid)[0] * unit, atol=0.3)
    assert turned.sum() == pytest.approx(axial.sum(), rel=0.02)  # the skin's voxels hold part air


def test_simulated_protons_start_across_their_ray():
    beamlet, uniform = replace(ray((2, -3, 6)), sigma_spot_mm=5), np.random.default_rng(0).random((20_000, 3))
    rows, unit = primaries(beamlet, challenge_machine("proton"), uniform), np.array([2, -3, 6]) / 7
    np.testing.assert_allclose(rows[:, 3:6] - unit, 0, atol=1e-6)
    np.testing.assert_allclose(np.cov(rows[:, :3].T), 25 * (np.eye(3) - np.outer(unit, unit)), atol=0.7)


@pytest.mark.parametrize(
    ("particle", "axis", "deg"),
    [
        *[("photon", *turn) for turn in [(POSTERIOR, 33), (POSTERIOR, 90), (HEAD, 20)]],
        *[("proton", *turn) for turn in [(POSTERIOR, 33), (LEFT, 90), (HEAD, 20), (np.array([1, 2, 2]) / 3, 70)]],
    ],
)
def test_turning_patient_and_beam_together_changes_nothing(no_field, aim, particle, axis, deg):
    ct, beam = ball(SPACING_MM[particle], lung=True), aim(particle, 40, MIDDLE_MM, energy_mev=80)
    turn = Rotation.from_rotvec(axis * deg, degrees=True)
    if particle == "proton":
        turned = replace(beam, source_mm=turn.apply(beam.source_mm), target_mm=turn.apply(beam.target_mm))
    else:
        angles = {"gantry_deg": 40 + deg} if axis is HEAD else {"couch_deg": deg}
        turned = replace(beam, isocenter_mm=turn.apply(beam.isocenter_mm), **angles)
    (found,) = doses(no_field[particle], Image(ct.grid.turned(turn.as_matrix()), ct.values_zyx), [turned])
    # The voxels are the same, but may be upside down, which the protons' fixed scattering paths can tell.
    assert rms(found, doses(no_field[particle], ct, [beam])[0]) < 2e-3


def test_an_image_of_cubes_has_no_slices_to_tell_a_turn_by(shipped, aim):
    ct, beam = ball(lung=True), aim("proton", 40, MIDDLE_MM, energy_mev=80)
    turn = Rotation.from_euler("y", 70, degrees=True)
    turned = replace(beam, source_mm=turn.apply(beam.source_mm), target_mm=turn.apply(beam.target_mm))
    (found,) = doses(shipped["proton"], Image(ct.grid.turned(turn.as_matrix()), ct.values_zyx), [turned])
    assert rms(found, doses(shipped["proton"], ct, [beam])[0]) < 2e-3


def mixed(aim, particle):
    if particle == "proton":
        return [ray(each) for each in [(1, 0, 0), (3, 1, 2), (0, 0, 1), (3, 1, 2), (1, 4, -1), (0, 1, 0), (4, 0, 1)]]
    setups = [(0, None), (25, None), (90, None), (25, None), (0, "FFDL"), (0, None), (300, "HFP")]
    return [
        replace(aim("photon", 50 * i, MIDDLE_MM), couch_deg=couch_deg, patient_position=position)
        for i, (couch_deg, position) in enumerate(setups)
    ]


@both
def test_mixed_directions_keep_their_order_and_add_up(no_field, aim, particle):
    engine, ct, beams = no_field[particle], ball((3.0, 2.5, 4.0), lung=True), mixed(aim, particle)
    together, weights = doses(engine, ct, beams), range(1, len(beams) + 1)
    batched = doses(DoseEngine(engine.model, engine.device, 3, engine.machine), ct, beams[::-1])[::-1]
    assert max(map(rms, batched, together)) < 1e-4
    expected = np.tensordot(weights, together, 1)
    assert abs(engine.summed(engine.prepare(ct), beams, weights).values_zyx - expected).max() < 2e-3 * expected.max()


def test_rays_that_are_parallel_but_for_rounding_share_one_turn(shipped):
    patient, rng = shipped["proton"].prepare(ball(size_mm=(16, 16, 16))), np.random.default_rng(0)
    for direction in (3, 1, 2), (1, 1, 1), (0, 0, 1), (0, 0, -1), (1, 2, 0):
        rays = [ray(direction, aside_mm) for aside_mm in rng.uniform(-50, 50, (200, 3))]
        rays = [Beamlet(np.round(each.source_mm, 2), np.round(each.target_mm, 2), 70) for each in rays]
        turns, turned = zip(*patient.into_plane(rays), strict=True)
        assert len(set(turns)) == 1 and all(each.source_mm[2] == each.target_mm[2] for each in turned)


def test_a_lone_ray_resamples_only_its_surroundings(shipped):
    patient = shipped["proton"].prepare(Image(Grid((40, 75, 30), (8.0, 8.0, 16.0)), np.zeros((40, 75, 30), np.int16)))
    turned, _ = patient.facing(Beamlet((-880, 300, -100), (120, 300, 300), 100))
    assert np.prod(turned.anatomy.grid.shape_zyx) < 0.25 * np.prod(patient.anatomy.grid.shape_zyx)


def test_only_a_few_turns_are_held_at_once(shipped, monkeypatch):
    engine, alive, most, turned = shipped["proton"], weakref.WeakSet(), [], Patient.turned

    def counted(patient, turn):
        alive.add(found := turned(patient, turn))
        most.append(len(alive))
        return found

    monkeypatch.setattr(Patient, "turned", counted)
    monkeypatch.setattr(engine, "_workers", 1)
    monkeypatch.setattr(engine, "_terms", lambda patient, beams: [([], None)])
    gc.disable()
    try:
        engine.summed(engine.prepare(ball(size_mm=(12, 12, 12))), [ray((30, 7, z)) for z in range(1, 21)], [1] * 20)
    finally:
        gc.enable()
    assert len(most) == 20 and max(most) <= TURNS_KEPT + 3


@both
def test_gradients_pass_through_a_turn(no_field, aim, particle):
    """Dose is linear in the terms, so their product with its gradient is the dose again."""
    engine = no_field[particle]
    for beam in mixed(aim, particle)[1:3]:
        patient, turned = Patient(ball((4.0, 4.0, 4.0)), engine.model, engine.device).facing(beam)
        with torch.no_grad():
            terms = engine.model(patient.anatomy, turned, engine.machine)
        terms = [replace(term, coefficients=term.coefficients.clone().requires_grad_()) for term in terms]
        _, dose = patient.dose(terms)
        total = (dose * torch.rand(dose.shape, generator=torch.Generator().manual_seed(0))).sum()
        total.backward()
        product = sum((term.coefficients * term.coefficients.grad).sum() for term in terms)
        assert total.item() > 0 and product.item() == pytest.approx(total.item(), rel=1e-3)


def test_a_turned_ray_that_starts_inside_is_refused_by_its_place(shipped):
    engine, inside = shipped["proton"], Beamlet(MIDDLE_MM, np.add(MIDDLE_MM, (30, 10, 20)), 70)
    with pytest.raises(InputError, match=r"^second: .*starts inside the image"):
        engine.check_on(engine.prepare(ball((4.0, 4.0, 4.0))), {"first": ray(HEAD), "second": inside})


def test_a_turned_ray_that_misses_gives_zeros(shipped):
    engine, ct, rays = shipped["proton"], ball((4.0, 4.0, 4.0)), [ray((3, 1, 2), (0, 400, z)) for z in (0, 900)]
    assert not any(dose.any() for beam in rays for dose in doses(engine, ct, [beam]))
    assert not engine.summed(engine.prepare(ct), rays, [1, 1]).values_zyx.any()


def test_training_scores_a_turned_label_through_the_same_path(shipped, tmp_path):
    engine, ct, case = shipped["proton"], ball((4.0, 4.0, 4.0)), CaseFolder(tmp_path / "case")
    write_image(case.ct_path, ct)
    write_plan(case.plan_path, [ray(FEET)])
    losses = []
    for direction in FEET, LEFT:
        write_image(case.dose_folder / "Dose_B0_R0_L0.mha", Image(ct.grid, doses(engine, ct, [ray(direction)])[0]))
        with torch.no_grad():
            losses.append(float(Scorer(engine.model, engine.device).loss(*find_labels([case.folder]))))
    assert losses[0] < 0.01 and losses[1] > 0.1
