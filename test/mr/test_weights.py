"""Generator bundles, the choice among them, and the authors' checkpoints. Their released files are not used."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from beam3r.cli.import_weights import import_weights
from beam3r.cli.sct import sct
from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io.images import read_ct, write_image
from beam3r.mr import CtGenerator, RegionalGenerators, config
from beam3r.mr.body import bounds
from beam3r.mr.bundles import GeneratorBundle, generator_path, load_generator, save_generator
from beam3r.mr.networks import build_model, patch_discriminator
from beam3r.paths import SHIPPED_WEIGHTS


def save_constant(folder, hu, region=None, voxel_xyz_mm=(2.0, 2.0, 2.0), name=None):
    """A generator that gives `hu` everywhere."""
    settings = replace(config.lean_preset(region), voxel_xyz_mm=voxel_xyz_mm, features=(2,) * 6, hu_mean=hu, hu_std=0)
    save_generator(
        folder / name if name else generator_path(folder, settings), GeneratorBundle(build_model(settings), [])
    )


def heart_hu(generator, mr):
    return generator(mr).values_zyx[6, 70, 95]


def test_a_region_gets_its_own_generator_or_else_the_general_one(tmp_path, pair):
    save_constant(tmp_path, 100, "thorax")
    assert heart_hu(CtGenerator.load(tmp_path, region="thoracic"), pair[0]) == 100
    for region in None, "abdomen":
        with pytest.raises(InputError, match="region: there are generators for thorax only"):
            CtGenerator.load(tmp_path, region=region)
    save_constant(tmp_path, 200)
    generators = RegionalGenerators(tmp_path)
    assert [heart_hu(generators.for_region(region), pair[0]) for region in ("thorax", "abdomen")] == [100, 200]
    assert generators.for_region(None) is generators.for_region("abdomen")


def test_the_generator_of_the_nearest_voxel_size_is_used(tmp_path, pair):
    save_constant(tmp_path, 100, name="sct-2x2x2mm.safetensors")
    save_constant(tmp_path, 200, voxel_xyz_mm=(1.0, 1.0, 3.0), name="sct-1x1x3mm.safetensors")
    fine = Image(replace(pair[0].grid, spacing_xyz_mm=(1.1, 1.1, 3.0)), pair[0].values_zyx)
    assert [heart_hu(CtGenerator.load(tmp_path), mr) for mr in (pair[0], fine)] == [100, 200]


def test_a_folder_of_dose_weights_leaves_the_shipped_generator(tmp_path, generator):
    shutil.copy(SHIPPED_WEIGHTS / "proton.safetensors", tmp_path)
    torch.testing.assert_close(
        CtGenerator.load(tmp_path, "cpu").models[0].state_dict(), generator.models[0].state_dict()
    )


def test_wrong_weights_are_refused(tmp_path):
    with pytest.raises(InputError, match="absent: no such folder"):
        CtGenerator.load(tmp_path / "absent")
    with pytest.raises(InputError, match="region: expected thorax or abdomen, got 'knee'"):
        CtGenerator.load(region="knee")
    shipped = (SHIPPED_WEIGHTS / "sct.safetensors").read_bytes()
    for name, content, cause in [
        ("sct", (SHIPPED_WEIGHTS / "proton.safetensors").read_bytes(), "kind: expected a synthetic-CT|format_version"),
        ("sct", shipped[:-1] + bytes([shipped[-1] ^ 1]), "sha256: the bundle is damaged"),
        ("sct", shipped[:1000], "not a whole BEAM3R weight bundle"),
        ("sct-thorax", shipped, "region: the name says thorax"),
        ("sct-old", shipped, "a generator's name is"),
    ]:
        (path := tmp_path / f"{name}.safetensors").write_bytes(content)
        with pytest.raises(InputError, match=rf"{name}\.safetensors: ({cause})"):
            CtGenerator.load(tmp_path, region="thorax")
        path.unlink()


def test_the_command_writes_the_generators_ct_and_spares_its_input(tmp_path, generator, pair):
    write_image(mr := tmp_path / "mr.nii.gz", pair[0])
    sct(mr, ct := tmp_path / "ct.mha", device="cpu")
    np.testing.assert_array_equal(read_ct(ct).values_zyx, generator(pair[0]).values_zyx)
    with pytest.raises(InputError, match="would overwrite an input"):
        sct(mr, mr)
    with pytest.raises(InputError, match=r"ct\.mha: voxels: not an MR image"):
        sct(ct, tmp_path / "new/again.mha")
    assert sorted(tmp_path.iterdir()) == [ct, mr]


def test_the_published_networks_have_the_published_sizes():
    pytest.importorskip("einops")
    with torch.device("meta"):
        discriminator = patch_discriminator()
    published = build_model(config.paper_preset("thorax", (2.0, 2.0, 2.0), 0, 1))
    assert round(sum(p.numel() for p in published.parameters()) / 1e6, 2) == 72.76
    assert sum(p.numel() for p in discriminator.parameters()) == 2_643_137


@pytest.fixture
def theirs(monkeypatch):
    """MONAI's own network, narrowed to keep the test fast."""
    pytest.importorskip("einops")
    from beam3r.mr.monai_parts import SwinUNETR

    monkeypatch.setattr(config, "PUBLISHED_FEATURES", 12)
    return SwinUNETR(in_channels=1, out_channels=1, feature_size=12, use_v2=True).eval()


@torch.no_grad()
def test_an_imported_generator_computes_what_the_authors_do(theirs, tmp_path):
    from beam3r.mr.monai_parts import sliding_window_inference

    torch.save({"GENERATOR_MODEL_STATE": theirs.state_dict()}, wrapped := tmp_path / "sct_photon_abdomen.pth")
    torch.save(theirs.state_dict(), flat := tmp_path / "sct_proton_abdomen.pth")
    import_weights([wrapped, flat], tmp_path / "weights")
    assert len(CtGenerator.load(tmp_path / "weights", region="abdomen").models) == 2
    model = load_generator(tmp_path / "weights/sct-abdomen-2x2x2mm.safetensors").model
    assert model.config.window_zyx == (64, 160, 160)

    model.config = replace(model.config, window_zyx=(32, 32, 64))
    mr = torch.zeros(32, 64, 64)
    mr[:, 2:20, 5:60] = 1 + torch.rand(32, 18, 55)  # the last of three windows is empty
    expected = sliding_window_inference(((mr - mr.mean()) / mr.std())[None, None], (32, 32, 64), 1, theirs, 0.5)[0, 0]
    windows = []
    model.register_forward_hook(lambda *_: windows.append(1))
    box = bounds(mr > 0)
    torch.testing.assert_close(model.translate(mr, mr > 0, box), expected[box] * 449.003 - 745.2554)
    assert len(windows) == 2


def test_a_checkpoint_that_does_not_fit_is_refused(theirs, tmp_path):
    torch.save(state := theirs.state_dict(), unnamed := tmp_path / "generator.pth")
    with pytest.raises(InputError, match=r"generator\.pth: a generator's name must say photon or proton"):
        import_weights([unnamed], tmp_path / "weights")
    del state["out.conv.conv.bias"]
    torch.save(state, partial := tmp_path / "sct_photon_thorax.pth")
    with pytest.raises(InputError, match=r"out\.conv\.conv\.bias: missing"):
        import_weights([partial], tmp_path / "weights")
    assert not (tmp_path / "weights").exists()
