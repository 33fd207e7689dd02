from dataclasses import replace

import pytest
import torch

from beam3r.errors import InputError
from beam3r.machine import challenge_machine
from beam3r.nets.config import preset
from beam3r.nets.model import DoseModel
from beam3r.plan.beams import Beamlet

ENERGIES_MEV = challenge_machine("proton").energy_mev
PARTICLES = pytest.mark.parametrize("particle", ["photon", "proton"])


def model_of(name, particle, **changes):
    config = preset(name, particle)
    torch.manual_seed(0)
    return DoseModel(replace(config, network=replace(config.network, **changes))).eval()


def packed_for(network, planes=9, rows=16, slices=8):
    return torch.randn(planes, 4 * network.config.inputs, rows, slices, generator=torch.Generator().manual_seed(1))


def planes_that_feed(network, plane):
    packed = packed_for(network, rows=8).double().requires_grad_()
    (gradient,) = torch.autograd.grad(network.double()(packed, ENERGIES_MEV[0])[plane].sum(), packed)
    strength = gradient.flatten(1).norm(dim=1)
    return (strength > 1e-12 * strength.max()).nonzero().flatten().tolist()


@pytest.mark.parametrize(("particle", "count"), [("photon", 1_772_070), ("proton", 734_985)])
def test_paper_preset_has_the_published_parameter_count(particle, count):
    assert sum(parameter.numel() for parameter in model_of("paper", particle).parameters()) == count


@PARTICLES
def test_new_paper_network_sees_everything_upstream_and_two_planes_ahead(particle):
    assert planes_that_feed(model_of("paper", particle).network, 4) == list(range(7))


def test_open_gate_lets_photon_planes_see_downstream():
    network = model_of("paper", "photon").network
    torch.nn.init.ones_(network.passes[0].gate)
    assert planes_that_feed(network, 4) == list(range(9))


@pytest.mark.parametrize(
    ("particle", "without"),
    [("photon", {"bidirectional": False}), ("proton", {"plane_gain": False, "bragg_head": False})],
)
@torch.no_grad()
def test_parts_of_later_stages_change_nothing_at_first(particle, without):
    whole, reduced = model_of("paper", particle).network, model_of("paper", particle, **without).network
    assert reduced.load_state_dict(whole.state_dict(), strict=False).unexpected_keys
    packed = packed_for(whole)
    assert torch.equal(whole(packed, ENERGIES_MEV[3]), reduced(packed, ENERGIES_MEV[3]))


@PARTICLES
@torch.no_grad()
def test_new_lean_network_corrects_nothing(particle):
    network = model_of("lean", particle).network
    packed = packed_for(network, 8, 16, 16)
    outputs = network(packed, ENERGIES_MEV[3])
    assert outputs[:, 0].shape == packed[:, 0].shape
    assert not outputs.any()


def test_paper_preset_knows_only_tabulated_energies_and_lean_any():
    def beamlet(energy_mev):
        return Beamlet((-1000.0, 0.0, 0.0), (0.0, 0.0, 0.0), energy_mev)

    paper, between = model_of("paper", "proton"), beamlet(sum(ENERGIES_MEV[10:12]) / 2)
    paper.check(beamlet(ENERGIES_MEV[10] + 0.0009), challenge_machine("proton"))
    model_of("lean", "proton").check(between, challenge_machine("proton"))
    with pytest.raises(InputError, match="energy: these weights know only tabulated energies"):
        paper.check(between, challenge_machine("proton"))
