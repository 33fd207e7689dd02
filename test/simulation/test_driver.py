"""The driver's physics against published tables and formulas. It needs BEAM3R_GEANT4, a Geant4 installation."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from beam3r.geometry.grid import Grid, Image
from beam3r.machine import challenge_machine
from beam3r.simulation.geant4 import monte_carlo

GEANT4 = os.environ.get("BEAM3R_GEANT4")
pytestmark = pytest.mark.skipif(not GEANT4, reason="BEAM3R_GEANT4 is not set")
LINAC = challenge_machine("photon")
PENCIL = replace(
    challenge_machine("proton"), energy_mev=(60.0, 250.0), sigma_energy_mev=(0.0, 20.0), sigma_spot_mm=(0.1, 0.1)
)
FINE_MM = 0.25


def block(hu, shape_zyx, spacing_xyz_mm):
    """Its face is at y = 0, a metre from the source at gantry 0."""
    origin_mm = np.multiply(spacing_xyz_mm, [(1 - shape_zyx[2]) / 2, 0.5, (1 - shape_zyx[0]) / 2])
    return Image(Grid(shape_zyx, spacing_xyz_mm, tuple(origin_mm)), np.full(shape_zyx, hu, np.int16))


def dose(ct, machine, beam, histories, transport="condensed"):
    with monte_carlo(ct, machine, transport, Path(GEANT4)) as simulate:
        return simulate(beam, histories, np.random.default_rng(0)).astype(float)


def crossing(values, level):
    """Where falling values pass `level` for the last time, in mm from the first voxel's centre."""
    last = np.flatnonzero(values > level)[-1]
    return FINE_MM * (last + (values[last] - level) / (values[last] - values[last + 1]))


@pytest.fixture(scope="module")
def pencil(aim):
    """R80 and the entrance's sigma, from its quartiles, of 60 MeV protons in a block of 0 HU."""

    def measure(transport="condensed", **settings):
        ct, histories = block(0, (1, 140, 240), (FINE_MM, FINE_MM, 60.0)), 4000 if transport == "geant4" else 20_000
        beam = aim("proton", 0, energy_mev=60.0)
        dose_yx = dose(ct, replace(PENCIL, **settings), beam, histories, transport)[0]
        by_depth, beyond = dose_yx.sum(1), dose_yx[:8].sum(0)[::-1].cumsum()[::-1] / dose_yx[:8].sum()
        return crossing(by_depth, 0.8 * by_depth.max()), (crossing(beyond, 0.25) - crossing(beyond, 0.75)) / 1.349

    return measure


@pytest.fixture(scope="module")
def vacuum_range_mm(pencil):
    return pencil(upstream_air=False)[0]


# Highland's formula, as Lynch and Dahl give it, for 1 / 304 of a radiation length at 59.4 MeV: p beta is 115.3 MeV.
AIR_SIGMA_MM = 13.6 / 115.3 * np.sqrt(1 / 304) * (1 + 0.038 * np.log(1 / 304)) * 1000 / np.sqrt(3)
AIR_WET_MM = 1.205 * 0.883  # air's density, and its stopping power per gram over water's
WATER_IN_BLOCK = 1 / 1.02  # 0 HU is soft tissue


@pytest.mark.parametrize("transport, share", [("condensed", 1.0), ("condensed", 0.36), ("geant4", 1.0)])
def test_air_shortens_and_widens_a_pencil(pencil, vacuum_range_mm, transport, share):
    range_mm, sigma_mm = pencil(transport, air_scatter_share=share)
    assert vacuum_range_mm - range_mm == pytest.approx(AIR_WET_MM * WATER_IN_BLOCK, abs=0.1)
    assert sigma_mm == pytest.approx(AIR_SIGMA_MM * np.sqrt(share), rel=0.08)  # the formula is good to 11 %


@pytest.mark.parametrize("wet_mm, air", [(10.0, True), (-2.0, False)])
def test_an_upstream_thickness_replaces_the_airs_and_does_not_scatter(pencil, vacuum_range_mm, wet_mm, air):
    range_mm, sigma_mm = pencil(upstream_wet_mm=wet_mm, upstream_air=air, air_scatter_share=1.0)
    assert vacuum_range_mm - range_mm == pytest.approx(wet_mm * WATER_IN_BLOCK, abs=0.15)
    assert sigma_mm == pytest.approx(AIR_SIGMA_MM * air, abs=0.25)


@pytest.mark.parametrize("energy_mev, air_cm2_g", [(0.5, 0.0871), (10.0, 0.02045)])  # NIST
def test_air_attenuates_each_photon_energy_from_behind_the_source(aim, energy_mev, air_cm2_g):
    edges_mev = 0.999 * energy_mev, 1.001 * energy_mev
    machine = replace(LINAC, spectrum_edges_mev=edges_mev, spectrum_weights=(1.0,), air_before_source_mm=5000.0)
    ct, beam = block(0, (1, 1, 1), (900.0, 900.0, 900.0)), aim("photon", 0)
    with_air, without = (dose(ct, replace(machine, upstream_air=air), beam, 400_000).sum() for air in (True, False))
    assert with_air / without == pytest.approx(np.exp(-air_cm2_g * 1.205e-3 * 600), abs=0.004)


def test_an_energy_beyond_the_tables_is_refused(aim):
    with pytest.raises(ChildProcessError, match=r"a primary has 3\d\d.* MeV; the tables end at 301"):
        dose(block(0, (1, 1, 1), (9.0, 9.0, 9.0)), PENCIL, aim("proton", 0, energy_mev=250.0), 10_000)


@pytest.mark.parametrize("field_z_tesla", [0.0, -1.5])
def test_condensed_transport_keeps_geant4s_share_in_a_narrow_20_mev_beam(aim, field_z_tesla):
    """In lung, where positrons, scattering and the density effect decide how much of the dose leaves the beam."""
    machine = replace(LINAC, spectrum_edges_mev=(19.0, 20.0), spectrum_weights=(1.0,), field_z_tesla=field_z_tesla)
    ct, beam = block(-500, (30, 50, 30), (4.0, 4.0, 4.0)), aim("photon", 0, tips_mm=(-10, 10), pairs=range(38, 42))
    geant4, condensed = dose(ct, machine, beam, 300_000, "geant4"), dose(ct, machine, beam, 600_000)
    for part in np.s_[12:18, :, 12:18], np.s_[:, :, :15]:
        assert condensed[part].sum() / condensed.sum() == pytest.approx(geant4[part].sum() / geant4.sum(), abs=0.006)
    assert condensed.sum() == pytest.approx(geant4.sum(), rel=0.022)  # three times the noise
