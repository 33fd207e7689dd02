"""The published inputs against a NumPy and SciPy reading of the authors' definitions, node by node in world space."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from beam3r.engine import DoseEngine, Patient
from beam3r.geometry.grid import Grid, Image
from beam3r.nets.config import LatticeConfig, ModelConfig, preset
from beam3r.nets.model import DoseModel
from beam3r.physics.published import stopping_factors
from beam3r.plan.beams import Beamlet, ControlPoint

CPU = torch.device("cpu")
NODES = 96, 48, 16
STEPS_MM = {"photon": (1.0, 1.0, 2.0), "proton": (0.5, 0.5, 3.0)}
GRIDS = {
    "photon": Grid((12, 30, 34), (2.0, 2.0, 2.0), (-31.3, -27.1, -10.7)),
    "proton": Grid((12, 30, 34), (1.0, 1.0, 3.0), (-14.3, -12.1, -10.7)),
}
CURVE_HU = -1024, -999, -200, -199, -10, -9, 120, 121, 3000, 4000
CURVE_DENSITY = 0.0012, 0.00121, 0.8043754, 0.8183035, 1.006579, 0.9966749, 1.126553, 1.095097, 3.027294, 3.698428
UPPER_DENSITY = 0.05046545, 0.92688567, 0.99263267, 1.02385869, 1.126553, 1.575, np.inf
# Worked out separately, from the elements of the authors' seven materials.
FACTORS = {
    31.729: (0.87191, 0.99013, 1.01439, 1, 0.98978, 0.96668, 0.91333),
    100.0: (0.87573, 0.99033, 1.01262, 1, 0.98991, 0.96772, 0.91795),
    200.797: (0.87749, 0.99043, 1.01180, 1, 0.98997, 0.96820, 0.92007),
}
RANGE_MM = {31.729: 10.000, 100.0: 76.282, 200.797: 262.001}


def model_of(particle, nodes=NODES):
    paper = preset("paper", particle)
    lattice = LatticeConfig(paper.lattice.voxel_xyz_mm, paper.lattice.node_spacing_mm, nodes)
    torch.manual_seed(0)
    return DoseModel(
        ModelConfig("paper", paper.beam_model, paper.trained_on, lattice, paper.network, paper.dose_scale_gy)
    )


def ct_of(particle):
    """Every material, and edges so sharp that the spline overshoots both limits."""
    grid = GRIDS[particle]
    blocks = np.random.default_rng(0).choice([-1024, -700, -60, 5, 70, 400, 1400, 3500], (12, 10, 12))
    return Image(grid, blocks.repeat(3, 1).repeat(3, 2)[..., :34].astype(np.int16))


def inputs_of(beam, nodes=NODES):
    model = model_of(beam.particle, nodes)
    view = model.physics(Patient(ct_of(beam.particle), model, CPU).anatomy, beam, model.config.beam_model)
    return [channel.numpy() for channel in view.inputs]


def control_point(gantry_deg, isocenter_mm):
    left, right = np.zeros((2, 80))
    left[38:43], right[38:43] = (-12.4, -3, -250, 2.6, 5), (7, 15.7, 4, 9, -5)
    return ControlPoint(gantry_deg, isocenter_mm, 1000.0, tuple(left.tolist()), tuple(right.tolist()))


def beamlet(energy_mev, source_mm=1000.0, sigma_mm=5.5):
    target_mm = np.array([1.713, 2.207, 4.9])
    source = target_mm - source_mm * np.array([0.6, -0.8, 0])
    return Beamlet(tuple(source.tolist()), tuple(target_mm.tolist()), energy_mev, sigma_mm)


def frame(beam):
    """The anchor, the source, the three axes as rows, and the snap along z."""
    if beam.particle == "photon":
        anchor, sin, cos = np.array(beam.isocenter_mm), *(f(np.radians(beam.gantry_deg)) for f in (np.sin, np.cos))
        source, axes = anchor + 1000 * np.array([sin, -cos, 0]), [(-sin, cos, 0), (-cos, -sin, 0), (0, 0, 1)]
    else:
        anchor, source = np.array(beam.target_mm), np.array(beam.source_mm)
        depth = (anchor - source) / np.linalg.norm(anchor - source)
        axes = [depth, np.cross((0, 0, 1), depth), np.cross(depth, np.cross((0, 0, 1), depth))]
    origin, step = GRIDS[beam.particle].origin_xyz_mm[2], STEPS_MM[beam.particle][2]
    unsnapped = anchor[2] + step / 2
    snap = origin + step * np.round(np.round((unsnapped - origin) / step, 9)) - unsnapped
    return anchor, source, np.array(axes), np.array([0, 0, snap])


def centre_node(nodes):
    return np.array(nodes) / 2 - (0, 0.5, 0.5)


def nodes_mm(beam, nodes=NODES):
    anchor, _, axes, snap = frame(beam)
    return anchor + snap + (np.moveaxis(np.indices(nodes), 0, -1) - centre_node(nodes)) * STEPS_MM[beam.particle] @ axes


def sampled_hu(beam, nodes=NODES):
    ct = ct_of(beam.particle)
    x, y, z = np.moveaxis((nodes_mm(beam, nodes) - ct.grid.origin_xyz_mm) / ct.grid.spacing_xyz_mm, -1, 0)
    assert abs(z - z.round()).max() < 1e-9
    index = np.array([z.round(), y, x])
    inside = ((index >= 0) & (index <= np.reshape(ct.grid.shape_zyx, (3, 1, 1, 1)) - 1)).all(0)
    hu = ndimage.map_coordinates(ct.values_zyx.astype(float), index, order=3, mode="mirror")
    return np.where(inside, hu, -1024).clip(-1024, 3071)


def projected(picture, beam):
    _, source, axes, _ = frame(beam)
    length, *across = np.moveaxis((nodes_mm(beam) - source) @ axes.T, -1, 0)
    last = np.reshape(picture.shape, (2, 1, 1, 1)) - 1
    index = 1000 * np.array(across) / length / np.reshape(STEPS_MM[beam.particle][1:], (2, 1, 1, 1)) + last / 2
    return ndimage.map_coordinates(picture, index, order=1) * (length > 0) * ((index >= 0) & (index < last)).all(0)


@pytest.mark.parametrize("energy_mev", FACTORS)
def test_stopping_factors_match_the_table(energy_mev):
    np.testing.assert_allclose(stopping_factors(energy_mev), FACTORS[energy_mev], atol=6e-6)  # five decimals


@pytest.mark.parametrize(
    "point",
    [
        control_point(37.0, (1.2, 3.4, -0.2)),
        control_point(-110.0, (-6.0, 2.5, 7.0)),
        *(control_point(200.0, (1.2, 3.4, -10.7 + 2 * z)) for z in (3, 4, 6)),  # on a slice: ties go to even
    ],
)
def test_photon_inputs(point):
    binary = np.zeros((400, 400))
    for leaf, tips in enumerate(zip(point.left_mm, point.right_mm, strict=True)):
        left, right = np.clip(np.round(tips) + 200, 0, 400).astype(int)
        binary[left:right, 5 * leaf : 5 * leaf + 5] = 1
    j, k = np.indices((400, 200))
    picture = ndimage.map_coordinates(binary, [399 - j, 399 * k / 199], order=1)

    ct, aperture = inputs_of(point)
    np.testing.assert_allclose(ct, (sampled_hu(point) + 1024) / 4095, atol=3e-6)
    np.testing.assert_allclose(aperture, projected(picture, point), atol=5e-5)  # float32 indices near 200


@pytest.mark.parametrize("beam", [beamlet(31.729), beamlet(100.0, 700.0), beamlet(200.797, 15.2)])
def test_proton_inputs(beam):
    hu = sampled_hu(beam)
    density = np.interp(hu, CURVE_HU, CURVE_DENSITY)
    material = np.searchsorted(UPPER_DENSITY, density)
    assert len(np.unique(material)) == 7
    wet_mm = 0.5 * (density * np.take(FACTORS[beam.energy_mev], material)).cumsum(0)
    j, k = np.indices(NODES[1:])
    picture = np.exp(-(((j - 23.5) * 0.5) ** 2 + ((k - 7.5) * 3) ** 2) / (2 * 5.5**2))

    ct, spot, wet, remaining = inputs_of(beam)
    np.testing.assert_allclose(ct, (hu + 1024) / 4095, atol=3e-6)
    np.testing.assert_allclose(spot, projected(picture, beam), atol=1e-5)
    np.testing.assert_allclose(wet, wet_mm / 300, atol=3e-6)  # the tables' last digit
    np.testing.assert_allclose(remaining, (RANGE_MM[beam.energy_mev] - wet_mm) / 300, atol=5e-6)


def test_wet_and_remaining_range_are_clipped_separately():
    model, grid = model_of("proton", (1024, 16, 8)), Grid((10, 20, 520), (1.0, 1.0, 3.0), (-260.0, -10.0, -15.0))
    patient = Patient(Image(grid, np.full(grid.shape_zyx, 3000, np.int16)), model, CPU)
    *_, wet, remaining = model.physics(
        patient.anatomy, Beamlet((-1000.0, 0, 0), (0, 0, 0), 200.797), model.config.beam_model
    ).inputs
    wet_mm = 0.5 * 3.027294 * FACTORS[200.797][6] * np.arange(1, 1025)
    np.testing.assert_allclose(wet[:, 8, 4], (wet_mm / 300).clip(0, 2), atol=3e-5)
    np.testing.assert_allclose(remaining[:, 8, 4], ((262.001 - wet_mm) / 300).clip(-2, 1), atol=3e-5)


@pytest.mark.parametrize(
    ("beam", "scale_gy"), [(control_point(37.0, (1.2, 3.4, -0.2)), 1.17949e-4), (beamlet(31.729), 1.7444121e-3)]
)
def test_engine_reads_the_outputs_as_packed_spline_coefficients(beam, scale_gy):
    nodes, grid, outputs = (24, 16, 8), GRIDS[beam.particle], []
    model = model_of(beam.particle, nodes)
    torch.nn.init.ones_(model.network.decoder[-1].conv.bias[:3])  # mostly positive, and unlike between the phases
    model.network.register_forward_hook(lambda _, __, packed: outputs.append(packed.double().numpy()))
    engine = DoseEngine(model, CPU)
    (patch,) = engine.maps(engine.prepare(Image(grid, ct_of(beam.particle).values_zyx.clip(-1000))), [beam])

    anchor, _, axes, snap = frame(beam)
    voxels_mm = np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1) * grid.spacing_xyz_mm + grid.origin_xyz_mm
    t, h, w = np.moveaxis((voxels_mm - anchor - snap) @ axes.T / STEPS_MM[beam.particle] + centre_node(nodes), -1, 0)
    expected, (i, j) = np.zeros(grid.shape_zyx), np.indices(nodes[:2])
    for k in range(nodes[2]):
        valid = (t >= 0) & (t <= nodes[0] - 1) & (h >= 0) & (h <= nodes[1] - 1) & (abs(w - k) < 1e-3)
        plane = outputs[0][i // 2, 2 * (i % 2) + j % 2, j // 2, k]
        expected[valid] = ndimage.map_coordinates(plane, [t[valid], h[valid]], order=3, mode="mirror", prefilter=False)
    assert np.count_nonzero(expected > 0) > 500
    np.testing.assert_allclose(patch.expand(grid) / scale_gy, expected.clip(0), atol=3e-6)


def test_closed_aperture_gives_no_dose():
    engine = DoseEngine(model_of("photon"), CPU)
    closed = ControlPoint(0.0, (0.0, 0.0, 0.0), 1000.0, (3.0,) * 80, (3.0,) * 80)
    (patch,) = engine.maps(engine.prepare(ct_of("photon")), [closed])
    assert patch.values_zyx.size == 0
