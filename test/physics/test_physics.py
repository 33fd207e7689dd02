import numpy as np
import pytest
import torch
from scipy import ndimage

from beam3r.kernels.fan import fan_depth
from beam3r.physics.bragg import STEP_MM, BraggModel, range_mm
from beam3r.physics.electrons import STAGES, ElectronTransport
from beam3r.physics.scattering import displacement_variance, path_shifts
from beam3r.physics.tissue import body_mask, tissues


@pytest.mark.parametrize("energy_mev, pstar_mm", [(50, 22.27), (100, 77.18), (200, 259.6)])
def test_ranges_agree_with_pstar(energy_mev, pstar_mm):
    assert range_mm(energy_mev) == pytest.approx(1.005 * pstar_mm, rel=0.003)  # 78 eV, against PSTAR's 75


def test_density_follows_the_challenge_table():
    assert tissues().density_g_cm3(np.array([-1024, -200, 3000])) == pytest.approx([0.0012, 0.8043754, 3.027294])


@pytest.mark.parametrize("energy_mev", [35.0, 120.0, 200.0])
def test_an_unfitted_bragg_curve_holds_the_energy_and_falls_to_80_percent_at_the_range(energy_mev):
    dose = BraggModel()(energy_mev, 0.01 * energy_mev).dose_mev_per_mm.detach().numpy()
    assert 0.8 < dose.sum() * STEP_MM / energy_mev < 1.01  # the rest goes to nuclear collisions
    distal = np.arange(dose.argmax(), len(dose))
    assert STEP_MM * np.interp(-0.8 * dose.max(), -dose[distal], distal) == pytest.approx(range_mm(energy_mev), abs=0.2)


def test_constant_scattering_spreads_as_the_cube_of_depth():
    variance = displacement_variance(torch.full((101,), 1e-5), 2.0)
    assert float(variance[-1]) == pytest.approx(1e-5 * 201**3 / 3, rel=1e-3)


def test_the_path_bundle_is_centred_and_as_wide_as_fermi_eyges():
    power = 1e-5 * torch.linspace(1, 6, 100)
    shifts_mm = path_shifts(power, (2.0, 0.1, 0.2), 128)[:, -1] * torch.tensor([0.1, 0.2])
    assert shifts_mm.mean(0).abs().max() < 0.01
    assert shifts_mm.std(0, correction=0).tolist() == pytest.approx(
        [float(displacement_variance(power, 2.0)[-1]) ** 0.5] * 2, rel=0.03
    )


def test_fan_depth_follows_diverging_rays():
    scale = torch.linspace(0.5, 1, 60)
    density = torch.arange(41.0).expand(60, 9, 41).transpose(1, 2).contiguous()  # equal to the height index
    assert float(fan_depth(density, scale, (0.0, 4.0))[-1, 40, 4]) == pytest.approx(
        40 * float(scale.sum()) - 20, rel=1e-4
    )


@torch.no_grad()
@pytest.mark.parametrize("reach_mm", [None, 13.0])
def test_electron_streams_keep_their_energy_in_mixed_tissue(reach_mm):
    generator = torch.Generator().manual_seed(0)
    density, state = 0.5 + torch.rand(61, 61, 61, generator=generator), torch.zeros(4, 61, 61, 61)
    state[:3, 25, 30, 30] = 1
    *in_flight, dose = ElectronTransport(STAGES, (2, 1.5, 2), 1, reach_mm)(state, density, (1.0,), False)
    assert float((dose * density + (sum(in_flight) if reach_mm else 0)).sum()) == pytest.approx(3, rel=1e-3)


def test_the_body_mask_is_scipys_hole_filling():
    hu = np.where(np.random.default_rng(0).random((4, 30, 31)) < 0.45, -1024, 0)
    np.testing.assert_array_equal(body_mask(hu), [ndimage.binary_fill_holes(plane > -1024) for plane in hu])
