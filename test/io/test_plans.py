import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydicom import Dataset, uid

from beam3r.errors import InputError
from beam3r.io import schema
from beam3r.io.plans import read_plan, write_plan
from beam3r.machine import challenge_machine
from beam3r.plan.beams import Beamlet, ControlPoint, PlannedBeam

PHOTON = """{"beams": [{"beam_idx": 2, "SAD": 1000, "iso_center": [1, 2, 3.5], "num_mlc_leaf_pairs": 2,
  "control_points": [
    {"cp_idx": 7, "gantry_angle": 270, "mlc_left_int_mm": [-5, -2.5], "mlc_right_int_mm": [5, 0], "weight": 0.25},
    {"cp_idx": 8, "gantry_angle": -2, "mlc_left_int_mm": [0, 0], "mlc_right_int_mm": [0, 0]}]}]}"""
PROTON = """{"iso_center": [0, 0, 0], "beams": [{"gantry_angle": 90, "rays": [
    {"ray_idx": 11, "ray_source": [1000, 0, 5], "ray_target": [0, 0, 5],
     "beamlets": [{"energy": 100.5}, {"energy": 120, "sigma_spot_mm": 4.5, "weight": 3}]}]}]}"""
CONTROL_POINTS = [
    PlannedBeam("Dose_B2_CP007", ControlPoint(270, (1, 2, 3.5), 1000, (-5, -2.5), (5, 0)), 0.25),
    PlannedBeam("Dose_B2_CP008", ControlPoint(-2, (1, 2, 3.5), 1000, (0, 0), (0, 0)), 1),
]
BEAMLETS = [
    PlannedBeam("Dose_B0_R11_L0", Beamlet((1000, 0, 5), (0, 0, 5), 100.5), 1),
    PlannedBeam("Dose_B0_R11_L1", Beamlet((1000, 0, 5), (0, 0, 5), 120, 4.5), 3),
]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "plan.json").write_text(text, encoding)
        return read_plan(tmp_path / "plan.json")

    return read


def test_both_particles_are_read_and_named_as_in_the_data_set(read):
    assert read(PHOTON) == CONTROL_POINTS
    assert read(PROTON) == BEAMLETS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_crlf_and_extra_keys_change_nothing(read, encoding):
    text = PHOTON.replace("\n", "\r\n").replace('"SAD"', '"notes": "côté", "couch_angle": 0, "SAD"')
    text = text.replace('"cp_idx": 8', '"cp_idx": 8, "iso_center": [1, 2, 3.5]')
    assert read(text, encoding) == CONTROL_POINTS


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (PHOTON, '"SAD": 1000,', "", "beams[0].SAD: missing"),
        (PHOTON, "[1, 2, 3.5]", "[1, 2]", "beams[0].iso_center: List should have at least 3"),
        (PHOTON, "3.5", "1e300", "beams[0].iso_center[2]: expected less than"),
        (PHOTON, "270", "NaN", "beams[0].control_points[0].gantry_angle: expected a finite number, got NaN"),
        (PHOTON, "270", "true", "gantry_angle: expected a valid number, got true"),
        (PHOTON, "270", '"2,70"', 'gantry_angle: expected a valid number, got "2,70"'),
        (PHOTON, "[5, 0]", "[5]", "control_points[0].mlc_right_int_mm has 1 leaves, but num_mlc_leaf_pairs is 2"),
        (PHOTON, "0.25", "-1", "control_points[0].weight: expected greater than or equal to 0, got -1"),
        (PHOTON, '"cp_idx": 8', '"cp_idx": 7', "control_points[1]: has the same indices as beams[0].control_points[0]"),
        (PHOTON, '"weight"', '"Weight"', "control_points[0]: 'Weight' is 0.25, but it would be ignored"),
        (PHOTON, '"SAD"', '"weight": 2, "SAD"', "beams[0]: 'weight' is 2, but it would be ignored"),
        (PHOTON, '"SAD"', '"patient_position": "prone", "SAD"', "beams[0].patient_position: expected one of HFS"),
        (PHOTON, '"SAD"', '"couch_angle": 30, "TableAngle": 0, "SAD"', "'couch_angle' has two values"),
        (PHOTON, '"cp_idx": 8', '"couch_angle": 30', "control_points[1].couch_angle differs from its beam's"),
        (PHOTON, '"cp_idx": 8', '"patient_position": "FFS"', "control_points[1].patient_position differs from its"),
        (PHOTON, '"SAD"', '"energy": "6FFF", "SAD"', "'energy' is '6FFF', but the machine gives the spectrum"),
        (PROTON, '"rays"', '"couch_angle": 90, "rays"', "'couch_angle' is 90, but only 0 degrees"),
        (PHOTON, '"cp_idx": 8', '"iso_center": [0, 0, 0]', "control_points[1].iso_center differs from its beam's"),
        (PHOTON, '"SAD"', '"SAD": 900, "SAD"', "'SAD' has two values"),
        (PHOTON, '{"beams": [', '{"beams": [{"rays": []}, ', "mixes"),
        (PHOTON, '{"beams": [', '{"beams": [3, ', "beams[0]: expected an object, got 3"),
        (PHOTON, "]}]}", "", "not valid JSON"),
        (PROTON, "100.5", "0", "beams[0].rays[0].beamlets[0].energy: expected greater than 0"),
        (PROTON, "100.5", "null", "energy: expected a valid number, got null"),
        (PROTON, '"ray_target"', '"target"', "rays[0]: unknown key 'target'; the nearest known here is 'ray_target'"),
        ("", "", "[]", "beams: expected a JSON object"),
        ("", "", '{"beams": []}', "no beam has"),
        ("", "", '{"beams": [{"rays": []}]}', "no control points or beamlets"),
        ("", "", "[" * 100_000, "not valid JSON"),
        ("", "", "[" + "{},[]," * 1_000_000 + "{}]", "limit of 100,000 maps"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_plan_is_refused_in_one_line_that_names_the_field(read, text, old, new, message):
    with pytest.raises(InputError, match=r"^\S*plan\.json: .*$") as caught:
        read(text.replace(old, new))
    assert message in str(caught.value)


def test_too_many_maps_are_refused(read, monkeypatch):
    monkeypatch.setattr(schema, "MAX_MAPS", 1)
    with pytest.raises(InputError, match="2 control points or beamlets are more than the limit of 1"):
        read(PROTON)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "plan.json").open("wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(InputError, match="the limit for JSON is 64 MiB"):
        read_plan(tmp_path / "plan.json")


@pytest.mark.parametrize(("planned", "name"), [(CONTROL_POINTS, "Dose_B{}_CP000"), (BEAMLETS, "Dose_B{}_R0_L0")])
def test_a_written_plan_reads_back(tmp_path, planned, name):
    write_plan(tmp_path / "plan.json", [each.beam for each in planned])
    expected = [PlannedBeam(name.format(i), each.beam) for i, each in enumerate(planned)]
    assert read_plan(tmp_path / "plan.json") == expected


def test_a_written_beamlet_has_its_gantry_angle_and_may_hold_numpy_numbers(tmp_path):
    write_plan(tmp_path / "plan.json", [Beamlet(tuple(np.float32([-1000, 0, 0])), (0, 0, 0), np.float32(90))])
    assert json.loads((tmp_path / "plan.json").read_text())["beams"][0]["gantry_angle"] == 270


def test_a_plan_of_both_particles_is_not_written(tmp_path):
    with pytest.raises(InputError, match="one particle"):
        write_plan(tmp_path / "plan.json", [CONTROL_POINTS[0].beam, BEAMLETS[0].beam])


def changed(text, level, **keys):
    """The plan with more keys on its first object at a depth: 0 is the plan itself, and -1 a map."""
    objects = [json.loads(text)]
    for name in "beams", "control_points", "rays", "beamlets":
        objects += objects[-1].get(name, [])[:1]
    objects[level].update(keys)
    return json.dumps(objects[0])


LEVELS = [(PHOTON, level) for level in range(3)] + [(PROTON, level) for level in range(4)]
every_level = pytest.mark.parametrize(("text", "level"), LEVELS, ids=lambda value: str(value)[:6])


@every_level
def test_an_unknown_key_is_refused_at_every_level_and_notes_are_not(read, text, level):
    steps = ["beams[0]", *(["control_points[0]"] if text is PHOTON else ["rays[0]", "beamlets[0]"])]
    place = re.escape(".".join(steps[:level]) or "top level")
    for key in "fluence_mode", "field_z_tesla", "leaf_width_mm", "mlc_transmission", "fwhm_mm", "setup":
        with pytest.raises(InputError, match=f"plan.json: {place}: unknown key '{key}'.*'notes'"):
            read(changed(text, level, **{key: {"couch_angle": 90}}))
    assert read(changed(text, level, notes={"couch_angle": 90, "by": ["Zoë"]})) == read(text)


@pytest.mark.parametrize(
    ("text", "level", "key", "nearest"),
    [
        (PROTON, -1, "spot_weight", "weight"),
        (PROTON, -1, "sigma_mm", "sigma_spot_mm"),
        (PROTON, -1, "Energy", "energy"),
        (PHOTON, 1, "couch", "couch_angle"),
        (PHOTON, 1, "collimator", "collimator_angle"),
        (PHOTON, 1, "isocenter", "iso_center"),
        (PHOTON, 1, "sad", "SAD"),
        (PHOTON, 0, "note", "notes"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_nearest_known_key_is_named(read, text, level, key, nearest):
    with pytest.raises(InputError, match=f"unknown key '{key}'; the nearest known here is '{nearest}'"):
        read(changed(text, level, **{key: 5}))


@pytest.mark.parametrize(
    ("text", "level", "keys", "message"),
    [
        (PHOTON, 0, {"iso_center": [0, 0, 0]}, "beams[0].iso_center differs from the plan's"),
        (PHOTON, 0, {"SAD": 900}, "beams[0].SAD differs from the plan's"),
        (PHOTON, 0, {"particle": "proton"}, "'particle' is 'proton'"),
        (PHOTON, 1, {"gantry_angle": 90}, "'gantry_angle'"),
        (PHOTON, 1, {"MU": 100}, "give each control point or beamlet a 'weight'"),  # only one of the two has one
        (PHOTON, 1, {"jaws": "10x10"}, "only jaws that are open"),
        (PHOTON, -1, {"num_mlc_leaf_pairs": 60}, "'num_mlc_leaf_pairs'"),
        (PROTON, 1, {"sigma_spot_mm": 5}, "put 'sigma_spot_mm' on each beamlet"),
        (PROTON, 2, {"energy": 150}, "'energy'"),
        (PROTON, 2, {"weight": 2}, "put 'weight' on each"),
        (PROTON, -1, {"ray_target": [0, 9, 5]}, "'ray_target'"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_known_key_is_refused_where_it_would_be_ignored(read, text, level, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(changed(text, level, **keys))


@every_level
def test_what_the_model_fixes_may_be_stated_at_every_level(read, text, level):
    same = {"SAD": 1000, "iso_center": [1, 2, 3.5], "patient_position": "HFS", "range_shifter": "none"}
    stated = read(changed(text, level, couch_angle=0, collimator_angle=0, **same))
    assert [each.beam.direction.tolist() for each in stated] == [each.beam.direction.tolist() for each in read(text)]


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize(
    "keys",
    [
        {"couch_angle": 270, "collimator_angle": 15, "patient_position": "FFP"},
        {"PatientSupportAngle": 270, "BeamLimitingDeviceAngle": 15, "PatientPosition": "ffp "},
    ],
)
def test_the_setup_is_read_from_the_plan_or_the_beam_and_is_written_back(read, tmp_path, level, keys):
    beams = [each.beam for each in read(changed(PHOTON, level, **keys))]
    assert {(beam.couch_deg, beam.collimator_deg, beam.patient_position) for beam in beams} == {(270, 15, "FFP")}
    write_plan(tmp_path / "again.json", beams)
    assert [each.beam for each in read_plan(tmp_path / "again.json")] == beams


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({"energy": "18X"}, {"spectrum_edges_mev": (0, 18), "spectrum_weights": (1,)}, "'energy' is '18X'.* only 6 MV"),
        ({"jaw_x_mm": [-110, 110]}, {"jaw_mm": 110}, "'jaw_x_mm' is .*only jaws that are open to 200 mm"),
        ({"couch_angle": 0, "NominalBeamEnergy": 7}, {"spectrum_edges_mev": (0, 7), "spectrum_weights": (1,)}, "6 MV"),
    ],
)
def test_the_machine_must_bear_out_a_stated_energy_and_jaws(read, level, keys, changes, message):
    machine = replace(challenge_machine("photon"), leaf_pairs=2)
    plan = read(changed(PHOTON, level, **keys))
    with pytest.raises(InputError, match=message):
        for planned in plan:
            machine.check(planned.beam)
    for planned in plan:
        replace(machine, **changes).check(planned.beam)


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_an_image_of_a_job_is_a_plan(read, particle):
    cases = Path(__file__).parents[1] / "cases"
    (image,) = json.loads((cases / f"{particle}-ct/stacked-{particle}-beam-level-metadata.json").read_text())
    expected = read_plan(cases / f"{particle}-plan.json")
    assert [each.beam for each in read(json.dumps(image))] == [each.beam for each in expected]


@pytest.mark.parametrize("has_preamble", [True, False])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(uid.RTPlanStorage, "RT Plan"), (uid.RTIonPlanStorage, "RT Ion Plan"), (uid.CTImageStorage, "CT Image")],
)
def test_a_dicom_file_is_named_for_what_it_is(tmp_path, kind, name, has_preamble):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = kind, "1.2.3"
    dataset.save_as(tmp_path / "plan", implicit_vr=True, enforce_file_format=has_preamble)
    with pytest.raises(InputError, match=f"plan: expected JSON, got a DICOM {name} file"):
        read_plan(tmp_path / "plan")
