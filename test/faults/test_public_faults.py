"""Twenty-two faults that other dose and imaging software has had, and the tests that keep each out of BEAM3R.

`FAULTS` names the tests that cover each, here or elsewhere. Those without a path are in this module.

Three apply only in part. BEAM3R reads no DICOM RT Plan, so there are no control points to carry settings between (9),
no cumulative meterset or fraction scheme (10), and no accessory sequences (11). Their kind does apply to plan JSON:
what is missing or not modelled must be refused by name, and never dropped.
"""

import json
import logging
import re
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.challenge.job import run_job
from beam3r.challenge.metadata import read_job
from beam3r.cli import main
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import to_sitk
from beam3r.io.plans import beam_entry, read_plan

ROOT = Path(__file__).parents[2]
FAULTS = {
    "1. A flipped direction matrix displaced the dose": [
        "engine/test_engine.py::test_flipped_and_permuted_storage_gives_the_same_dose",
        "test_files_as_users_save_them_give_the_same_dose_on_their_own_grid",
    ],
    "2. Feet-first and prone mirrored the wrong axis": [
        "io/test_dicom.py::test_other_patient_positions_are_refused_by_name",
        "test_what_is_not_modelled_is_refused_by_name",
    ],
    "3. CT numbers outside the density table aborted the run": [
        "engine/test_engine.py::test_padding_values_and_pixel_types_change_nothing",
        "engine/test_engine.py::test_metal_beyond_the_table_counts_as_its_densest_entry",
        "io/test_dicom.py::test_unsigned_padding_is_not_metal",
    ],
    "4. Stored values were taken for HU": [
        "io/test_images.py::test_other_units_are_refused_as_ct",
        "io/test_dicom.py::test_storage_does_not_change_the_hu",
    ],
    "5. A missing slice or a negative spacing changed the geometry": [
        "io/test_dicom.py::test_a_missing_slice_is_located",
        "io/test_dicom.py::test_an_unusable_series_is_refused",
        "io/test_images.py::test_a_negative_spacing_is_a_flip",
    ],
    "6. Resampling confused voxel corners and centres": [
        "geometry/test_geometry.py::test_a_point_keeps_its_place_from_patient_to_beam_frame_and_back",
        "geometry/test_geometry.py::test_a_blob_keeps_its_place_and_mass_from_any_stored_grid_to_the_model_and_back",
    ],
    "7. An axis-parallel ray that missed gave NaN": ["test_beams_that_miss_keep_their_frames_as_zeros"],
    "8. Material outside the body counted in one place and not in another": [
        "test_a_couch_shortens_the_range_by_its_thickness",
        "engine/test_engine.py::test_gas_inside_the_body_keeps_its_dose_and_the_outside_has_none",
    ],
    "9. Later control points left out what had not changed": ["test_a_control_point_must_be_whole"],
    "10. Weights were per fraction, or cumulative": [
        "test_what_is_not_modelled_is_refused_by_name",
        "cli/test_dose_command.py::test_the_sum_is_the_weighted_maps_with_or_without_writing_them",
    ],
    "11. A range shifter was incomplete": ["test_what_is_not_modelled_is_refused_by_name"],
    "12. 32-bit sizes cut large images short": ["io/test_doses.py::test_simpleitk_reads_a_stack_above_4_gib"],
    "13. A truncated stream was read as whole": [
        "io/test_images.py::test_a_truncated_file_is_refused",
        "io/test_doses.py::test_any_patches_decode_to_the_same_bits",
    ],
    "14. A stack became a 3D vector image": ["io/test_doses.py::test_geometry_is_what_simpleitk_gives_a_joined_series"],
    "15. Gamma lost its unresolved points, and crashed on descending axes": [
        "evaluation/test_plan_metrics.py::test_gamma_counts_every_voxel_above_the_cutoff",
        "evaluation/test_plan_metrics.py::test_gamma_equals_the_challenges_call_on_the_whole_grid",
    ],
    "16. A compiler could not write its cache": ["test_the_image_has_a_compiler_and_keeps_its_caches_in_tmp"],
    "17. The image lacked a toolchain": [
        "test_the_image_has_a_compiler_and_keeps_its_caches_in_tmp",
        "kernels/test_dispatch.py::test_twin_that_fails_or_differs_gives_way_with_one_log_line",
        "challenge/test_server.py::test_the_server_listens_only_once_it_is_warm",
    ],
    "18. mamba-ssm installed, and then did not import": [
        "kernels/test_scan.py::test_mamba_ssm_needs_no_compiled_extension",
        "kernels/test_dispatch.py::test_twin_that_fails_or_differs_gives_way_with_one_log_line",
    ],
    "19. 32-bit offsets overflowed in a kernel": [
        "kernels/test_compilation.py::test_kernel_steps_through_its_volume_in_64_bits",
        "engine/test_engine.py::test_the_sum_is_the_weighted_sum_of_the_maps_in_any_company",
    ],
    "20. A T4 claimed bfloat16, and tiles outgrew shared memory": [
        "gpu/test_devices.py::test_bfloat16_is_chosen_by_compute_capability",
        "kernels/test_compilation.py::test_kernel_compiles_and_fits_shared_memory",
    ],
    "21. Workers ran out of memory": [
        "test_the_engine_waits_for_a_slow_writer",
        "test_beams_that_miss_keep_their_frames_as_zeros",
        "faults/test_limits.py::test_200_jobs_through_one_server_keep_its_memory_flat",
    ],
    "22. float64 doubled the importer's memory": ["test_beams_that_miss_keep_their_frames_as_zeros"],
}

both = pytest.mark.parametrize("particle", ["photon", "proton"])
GRID = Grid((14, 50, 30), (2.0, 2.0, 3.0), (-29.0, -49.0, -19.5))


def water_hu():
    """A block from y = -20 to 46 mm, with a rod of bone to one side."""
    hu = np.full(GRID.shape_zyx, -1024, np.int16)
    hu[1:, 15:48, 2:27] = 0
    hu[5:, 18:22, 15:18] = 900
    return hu


@pytest.fixture
def read(tmp_path, aim):
    """Reads a plan of one beam, after `change` has had its beam entry and its map's entry."""

    def read(particle, change):
        beam = beam_entry(aim(particle, 0))
        change(beam, beam["control_points"][0] if particle == "photon" else beam["rays"][0]["beamlets"][0])
        (tmp_path / "plan.json").write_text(json.dumps({"beams": [beam]}))
        return read_plan(tmp_path / "plan.json")

    return read


def test_every_fault_names_tests_that_exist():
    assert [int(fault.split(".")[0]) for fault in FAULTS] == list(range(1, 23))
    for test in (test for tests in FAULTS.values() for test in tests):
        module, _, name = test.rpartition("::")
        assert f"def {name}(" in (ROOT / "test" / module if module else Path(__file__)).read_text(), test


@both
def test_files_as_users_save_them_give_the_same_dose_on_their_own_grid(tmp_path, aim, particle):
    def dose(ct, name, beam, encoding, **extra):
        sitk.WriteImage(ct, path := tmp_path / name)
        text = json.dumps({"beams": [beam_entry(aim(particle, 20)) | beam]} | extra, indent=1, ensure_ascii=False)
        path.with_suffix(".json").write_text(text, encoding, newline="\r\n" if extra else "\n")
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["dose", str(path), str(path.with_suffix(".json")), "-o", f"{path} dose.mha", "--device", "cpu"])
        found = sitk.ReadImage(f"{path} dose.mha")
        assert found.IsSameImageGeometryAs(ct)
        return sitk.GetArrayFromImage(sitk.DICOMOrient(found, "LPS"))

    turned = beam_entry(aim(particle, 20 - 720))
    padded = to_sitk(Image(GRID, np.where(water_hu() == -1024, -3024.0, water_hu())))
    expected = dose(to_sitk(Image(GRID, water_hu())), "ct.mha", {}, "ascii")
    found = dose(sitk.DICOMOrient(padded, "SRA"), "côté gauche.nii.gz", turned, "utf-8-sig", notes="Zoë")
    assert abs(found - expected).max() < 1e-4 * expected.max()  # float32 sums in another order


def test_a_fraction_of_a_millimetre_of_leaf_travel_adds_its_share_of_dose(shipped, aim):
    engine = shipped["photon"]
    beams = [aim("photon", 0, tips_mm=(-5, tip_mm)) for tip_mm in (5, 5.3, 6)]
    narrow, between, wide = (m.values_zyx.sum() for m in engine.maps(engine.prepare(Image(GRID, water_hu())), beams))
    assert (between - narrow) / (wide - narrow) == pytest.approx(0.3, abs=0.1)


def test_an_energy_between_table_rows_has_a_range_between_theirs(shipped, aim):
    engine = shipped["proton"]
    rows_mev = np.array(engine.model.config.beam_model.energy_mev)
    lower, upper = rows_mev[rows_mev > 65][:2].tolist()
    beams = [aim("proton", 0, (-12.0, 0.0, 0.0), mev) for mev in (lower, (lower + upper) / 2, upper)]
    curves = [m.expand(GRID).sum((0, 2)) for m in engine.maps(engine.prepare(Image(GRID, water_hu())), beams)]
    short, between, long = (np.average(np.arange(len(curve)), weights=curve) for curve in curves)
    assert (between - short) / (long - short) == pytest.approx(0.5, abs=0.1)


@both
def test_beams_that_miss_keep_their_frames_as_zeros(tmp_path, shipped, aim, particle, caplog):
    beams = [aim(particle, angle, (400.0, 400.0, 0.0)) for angle in (0, 90, 180, 270)] + [aim(particle, 0)]
    entries = [beam_entry(beam) for beam in beams]
    for frame, entry in enumerate(entries):
        (each,) = entry["control_points"] if particle == "photon" else entry["rays"][0]["beamlets"]
        each["output_info"] = {"output_file_idx": 0, "idx_in_output": frame, "minimum_cutoff": 1e-9}
    (folder := tmp_path / "images/radiation-dose-calculation-source-ct-image-1").mkdir(parents=True)
    sitk.WriteImage(to_sitk(Image(GRID, water_hu().astype(float))), folder / "ct.mha")
    metadata = tmp_path / f"stacked-{particle}-beam-level-metadata.json"
    metadata.write_text(json.dumps([{"image_file_idx": 0, "beams": entries}]))

    with caplog.at_level(logging.INFO, "beam3r"):
        run_job(read_job(tmp_path), shipped[particle], tmp_path / "output")
    stack = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "output/images/stacked-radiation-dose-map-1/output.mha"))
    assert stack.dtype == np.float32
    assert [bool(frame.any()) for frame in stack] == [False] * 4 + [True]  # NaN would count as dose
    assert re.search(r"peak memory \d+ MiB", caplog.text)


def test_a_couch_shortens_the_range_by_its_thickness(shipped, aim):
    engine, with_couch = shipped["proton"], water_hu()
    with_couch[:, 3:8] = 0  # 10 mm, clear of the body
    beam = aim("proton", 0, (-12.0, 0.0, 0.0), 75)
    (plain,), (shifted,) = (engine.maps(engine.prepare(Image(GRID, hu)), [beam]) for hu in (water_hu(), with_couch))
    plain_mm, shifted_mm = (2 * patch.expand(GRID).sum((0, 2)).argmax() for patch in (plain, shifted))
    assert plain_mm - shifted_mm == 10


@pytest.mark.parametrize("key", ["gantry_angle", "mlc_left_int_mm", "mlc_right_int_mm"])
def test_a_control_point_must_be_whole(read, key):
    def add_a_point_without_it(beam, point):
        beam["control_points"].append({name: point[name] for name in point.keys() - {key, "cp_idx"}})

    with pytest.raises(InputError, match=rf"control_points\[1\].{key}: missing"):
        read("photon", add_a_point_without_it)


@pytest.mark.parametrize("level", [0, 1], ids=["beam", "map"])
@pytest.mark.parametrize(
    ("particle", "key", "value", "cause"),
    [
        ("proton", "range_shifter", {"id": "RS41"}, "accessory is not modelled"),
        ("proton", "RangeShifter", 41.0, "accessory is not modelled"),
        ("proton", "number_of_protons", 2e8, "give each control point or beamlet a 'weight'"),
        ("proton", "radiationMode", "carbon", "computed as protons"),
        ("proton", "PatientSupportAngle", 90, "only 0 degrees"),
        ("photon", "wedge_angle", 30, "accessory is not modelled"),
        ("photon", "bolus", True, "accessory is not modelled"),
        ("photon", "jaws", "10x10", "only jaws that are open"),
        ("proton", "Couch Angle", -15, "only 0 degrees"),
        ("photon", "MU", 120, "a 'weight'"),
        ("photon", "CumulativeMetersetWeight", 100, "a 'weight'"),
        ("photon", "energy", "6 MeV", "its nominal energy alone"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(read, level, particle, key, value, cause):
    with pytest.raises(InputError, match=rf"plan.json: beams\[0\].*'{key}' is .*{cause}"):
        read(particle, lambda *entries: entries[level].update({key: value}))


@pytest.mark.parametrize(
    ("particle", "extra"),
    [
        ("proton", {"rangeShifter": {"ID": 0, "eqThickness": 0}, "patient_position": "HFP", "particle": "protons"}),
        ("photon", {"wedges": [], "jaws": [-200, 200], "patient_position": "", "energy": "6X", "MU": 120}),
        ("photon", {"couch_angle": 0, "notes": {"fractions": 30, "wedge": 60}, "bolus": None}),
    ],
)
def test_keys_that_agree_with_the_model_change_nothing(read, particle, extra):
    (plain,) = read(particle, lambda beam, entry: None)
    assert read(particle, lambda beam, entry: (beam.update(extra), entry.update(weight=2))) == [
        replace(plain, weight=2)
    ]


def test_the_image_has_a_compiler_and_keeps_its_caches_in_tmp():
    """Building takes too long for here. `test/run_test.sh --docker` runs the image as its user, read-only."""
    recipe = (ROOT / "Dockerfile").read_text()
    assert {"gcc", "libc6-dev"} <= set(re.search("apt-get install(.*)", recipe)[1].split())
    # conda-forge's Python brings its headers
    assert f"conda-forge python={(ROOT / '.python-version').read_text().strip()} " in recipe
    for variable in "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME":
        assert f"{variable}=/tmp/" in recipe


def test_the_engine_waits_for_a_slow_writer(shipped, aim, monkeypatch):
    engine, started = shipped["proton"], []
    monkeypatch.setattr(engine, "_terms", lambda patient, beams: started.extend(beams) or [([], None)])
    maps = engine.maps(
        engine.prepare(Image(Grid((4, 9, 9), (1.0, 1.0, 3.0)), np.zeros((4, 9, 9)))), [aim("proton", 0)] * 1000
    )
    next(maps)
    time.sleep(0.2)  # time to run ahead, if it could
    assert 1 <= len(started) <= 10
    maps.close()
