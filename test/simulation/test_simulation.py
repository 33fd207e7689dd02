"""The tests that run Monte Carlo need BEAM3R_GEANT4, the prefix of a Geant4 installation."""

import os
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from beam3r.cli import main
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import read_ct, read_image
from beam3r.io.machines import load_machine
from beam3r.io.plans import read_plan
from beam3r.machine.catalogue import vacuum_machine
from beam3r.simulation.geant4 import monte_carlo
from beam3r.simulation.labels import Drawing, draw_case
from beam3r.simulation.sources import nominal_histories, primaries

GEANT4 = os.environ.get("BEAM3R_GEANT4")
SAMPLE_CT = next((Path(__file__).parents[1] / "cases/photon-ct/images").glob("*-1/*.mha"))
LINAC, NOZZLE = vacuum_machine("photon"), vacuum_machine("proton")
UNIFORM = stats.qmc.Sobol(3, seed=0).random(2**14)
needs_geant4 = pytest.mark.skipif(not GEANT4, reason="BEAM3R_GEANT4 is not set")


def test_photons_fill_the_aperture_with_the_challenges_spectrum(aim):
    point = aim("photon", 90, (1.0, 2.0, 3.0), tips_mm=(10, 30), pairs=range(30, 34))
    rows = primaries(point, LINAC, UNIFORM)
    at_isocentre_mm = rows[:, :3] + rows[:, 3:6] - point.isocenter_mm
    np.testing.assert_allclose(rows[0, :3], (1001, 2, 3))
    np.testing.assert_allclose([at_isocentre_mm.min(0), at_isocentre_mm.max(0)], [[0, 10, -50], [0, 30, -30]], atol=0.1)
    assert rows[:, 6].mean() == pytest.approx(1.324, abs=0.002)
    assert nominal_histories(point, LINAC) == 4e7


def test_protons_are_a_parallel_gaussian_of_the_tabulated_widths(aim):
    rows = primaries(aim("proton", 0, energy_mev=120.4273), NOZZLE, UNIFORM)
    np.testing.assert_allclose(rows.std(0, dtype=float), [5.6316, 0, 5.6316, 0, 0, 0, 1.3918], atol=0.01)


@pytest.mark.parametrize("ct_path", [SAMPLE_CT, None])
def test_a_seed_gives_one_case_whose_beams_the_engine_accepts(tmp_path, shipped, ct_path):
    first, second = (draw_case(tmp_path / name, ct_path, 1, Drawing(LINAC, 20, True, "mixed", 3)) for name in "ab")
    np.testing.assert_array_equal(*(read_ct(case / "image/ct.mha").values_zyx for case in (first, second)))
    plan = read_plan(first / f"{first.name}.json")
    assert plan == read_plan(second / f"{second.name}.json") and len(plan) == 20
    for planned in plan:
        shipped["photon"].check(planned.beam)
        assert nominal_histories(planned.beam, LINAC) > 0


def test_a_case_records_its_machine_and_any_linac_draws_a_spectrum_for_each(tmp_path):
    machine = replace(LINAC, name="mine", field_z_tesla=1.5)
    own, *drawn = (
        load_machine(
            draw_case(tmp_path, None, index, Drawing(machine, 1, True, "small", 3, index > 0)) / "machine.json"
        )
        for index in range(3)
    )
    assert own == machine
    assert {each.field_z_tesla for each in drawn} == {1.5}
    assert len({each.spectrum_edges_mev for each in (own, *drawn)}) == 3


def test_a_missing_installation_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(SystemExit, match="no Geant4"):
        main(["simulate", str(tmp_path / "labels"), "--geant4", str(tmp_path), "--histories", "9", "--phantoms", "1"])
    assert not any(tmp_path.iterdir())


@needs_geant4
def test_a_resumed_run_writes_the_same_labels(tmp_path):
    options = f"--geant4 {GEANT4} --particle photon --transport condensed --histories 2e4 --phantoms 1 --maps 2"
    last = tmp_path / "phantom--000/dose/Dose_B1_CP000.mha"
    found = []
    for _ in range(2):
        with pytest.raises(SystemExit, match="0"):
            main(["simulate", str(tmp_path), *options.split()])
        found.append(read_image(last).values_zyx)
        last.unlink()
    assert found[0].any()
    np.testing.assert_array_equal(*found)


def test_a_bad_ct_fails_its_own_cases_only(tmp_path, monkeypatch, capfd):
    @contextmanager
    def uniform_dose(ct, *_):
        yield lambda *_: np.ones(ct.grid.shape_zyx, np.float32)

    monkeypatch.setattr("beam3r.simulation.geant4.build_driver", lambda prefix: None)
    monkeypatch.setattr("beam3r.simulation.labels.monte_carlo", uniform_dose)
    (bad := tmp_path / "bad.mha").write_text("no image")
    options = "--geant4 g4 --particle photon --histories 9 --phantoms 1 --variants 2 --maps 1"
    for state in "1 map simulated", "skipped":
        with pytest.raises(SystemExit, match=r"2 of 3 cases failed; the first is bad--000: .*bad\.mha"):
            main(["simulate", str(tmp_path / "labels"), str(bad), *options.split()])
        assert f"phantom--000: {state}" in capfd.readouterr().out
    assert [path.parts[-3] for path in tmp_path.glob("labels/*/dose/*")] == ["phantom--000"]


@needs_geant4
@pytest.mark.parametrize("particle, histories, tolerance", [("proton", 6000, 0.03), ("photon", 1_000_000, 0.06)])
def test_condensed_transport_gives_geant4s_depth_dose_through_lung_and_bone(aim, particle, histories, tolerance):
    hu = np.repeat([0, -750, 600, 0], [10, 15, 5, 30])[:, None] * np.ones((24, 1, 40), np.int16)
    ct, curves = Image(Grid(hu.shape, (2.0, 2.0, 2.0), (-39.0, -59.0, -23.0)), hu), []
    for transport in "geant4", "condensed":
        with monte_carlo(ct, vacuum_machine(particle), transport, Path(GEANT4)) as simulate:
            curves.append(simulate(aim(particle, 8), histories, np.random.default_rng(0)).sum((0, 2)))
    assert abs(curves[1] - curves[0]).max() < tolerance * curves[0].max()  # about three times the noise
    assert curves[1].sum() == pytest.approx(curves[0].sum(), rel=0.01)
