from dataclasses import replace

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from beam3r.engine import DoseEngine
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.nets.bundle import Bundle, load_bundle, save_bundle
from beam3r.nets.config import preset
from beam3r.nets.model import DoseModel
from beam3r.plan.beams import Beamlet


@pytest.fixture
def path(tmp_path):
    save_bundle(tmp_path / "proton.safetensors", Bundle(DoseModel(preset("lean", "proton")), []))
    return tmp_path / "proton.safetensors"


def refusal(path, particle="proton"):
    with pytest.raises(InputError) as caught:
        load_bundle(path, particle)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


def edit_metadata(path, key, edit):
    with safetensors.safe_open(path, "pt") as stored:
        metadata = stored.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save(tensors, metadata | {key: edit(metadata[key])}))


@pytest.mark.parametrize("name", ["lean", "paper"])
@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_bundle_keeps_tensors_settings_and_provenance(tmp_path, name, particle):
    model, provenance = DoseModel(replace(preset(name, particle), dose_scale_gy=0.123)), [{"steps": 7}]
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter)
    save_bundle(tmp_path / "weights", Bundle(model, provenance))
    loaded = load_bundle(tmp_path / "weights", particle)
    assert (loaded.model.config, loaded.provenance, loaded.model.training) == (model.config, provenance, False)
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_engine_gives_the_same_dose_from_a_saved_paper_model(tmp_path):
    config = preset("paper", "proton")
    model = DoseModel(replace(config, lattice=replace(config.lattice, nodes=(16, 16, 8))))
    torch.nn.init.ones_(model.network.decoder[-1].conv.bias)
    save_bundle(tmp_path / "proton.safetensors", Bundle(model, []))
    ct = Image(Grid((8, 12, 12), (1.0, 1.0, 3.0)), np.zeros((8, 12, 12), np.int16))
    beam = Beamlet((-994.0, 6.0, 10.0), (6.0, 6.0, 10.0), config.beam_model.energy_mev[0])
    first, second = (
        engine.summed(engine.prepare(ct), [beam], [1.0]).values_zyx
        for engine in (DoseEngine(model, torch.device("cpu")), DoseEngine.load("proton", tmp_path, "cpu"))
    )
    assert first.any()
    np.testing.assert_array_equal(first, second)


def test_one_changed_bit_is_refused(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    assert "sha256: the bundle is damaged" in refusal(path)


def test_edited_settings_are_refused(path):
    edit_metadata(path, "config", lambda text: text.replace('"lean"', '"paper"'))
    assert "sha256: the bundle is damaged" in refusal(path)


@pytest.mark.parametrize("kept_bytes", [0, 5, 500, -1])
def test_truncated_bundle_is_refused(path, kept_bytes):
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert "not a whole BEAM3R weight bundle" in refusal(path)


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_foreign_file_is_refused(tmp_path, save):
    save({"weight": torch.ones(3)}, tmp_path / "other")
    assert "not a whole BEAM3R weight bundle" in refusal(tmp_path / "other")


def test_other_particle_is_refused(path):
    assert "particle: expected photon weights, got proton weights" in refusal(path, "photon")


def test_future_version_is_refused(path):
    edit_metadata(path, "format_version", lambda _: "99")
    assert "format_version: this release reads version" in refusal(path)


def test_weights_that_are_not_finite_are_refused(path):
    bundle = load_bundle(path, "proton")
    torch.nn.init.constant_(next(bundle.model.parameters()), torch.inf)
    save_bundle(path, bundle)
    assert "not all finite" in refusal(path)


def test_missing_bundle_is_refused(tmp_path):
    assert "no such file" in refusal(tmp_path / "proton.safetensors")
