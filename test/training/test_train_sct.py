import shutil

import numpy as np
import pytest
import torch

from beam3r.cli.train import PresetName, train
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import read_image, write_image
from beam3r.mr import CtGenerator
from beam3r.mr.bundles import load_generator
from beam3r.mr.networks import patch_discriminator
from beam3r.simulation.fields import Sampling
from beam3r.simulation.mr_contrast import OTHER, tissue_signal
from beam3r.training import sct_task
from beam3r.training.sct_subjects import find_subjects
from beam3r.training.trainer import Trainer

pytest.importorskip("accelerate")

PATIENTS = "1THB001", "1THB002", "1ABB003"
PAPER = {"sct": True, "preset": PresetName.PAPER, "window": (32, 32, 64), "features": 12}


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(sct_task, "PLANES_YX", ((32, 64),))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The data set's layout. Each patient is a cylinder with a core of 500 HU that is bright, as no real bone is."""
    root, grid = tmp_path_factory.mktemp("pairs"), Grid((32, 32, 64), (2.0, 2.0, 2.0))
    _, y, x = np.indices(grid.shape_zyx)
    for index, name in enumerate(PATIENTS):
        tissue = (np.hypot(y - 16, (x - 32) / 2) < 14).astype(int) + (np.hypot(y - 16, x - 26 - 5 * index) < 8)
        write_image(root / name / "image/ct.mha", Image(grid, np.int16([-1024, 40, 500])[tissue]))
        write_image(root / name / "image/mr.mha", Image(grid, np.int16([0, 300, 900])[tissue]))
    return root


def error_hu(generator, patient):
    mr, ct = (read_image(patient / f"image/{name}.mha") for name in ("mr", "ct"))
    return np.abs(generator(mr).values_zyx - ct.values_zyx)[ct.values_zyx > -1024].mean()


def test_fine_tuning_learns_a_sites_contrast_and_records_the_run(pairs, tmp_path):
    train([pairs], tmp_path, 20, sct=True, region="thorax", validation_share=0, learning_rate=2e-3)
    tuned, unseen = CtGenerator.load(tmp_path, region="thorax"), pairs / PATIENTS[2]
    assert error_hu(tuned, unseen) < 0.7 * error_hu(CtGenerator.load(), unseen)
    *history, record = load_generator(tmp_path / "sct-thorax.safetensors").provenance
    assert history and (record["pairs"], record["simulated_from"]) == (list(PATIENTS[:2]), [])


def test_a_run_on_simulated_mr_resumes_to_the_same_bits(pairs, tmp_path, monkeypatch):
    data = [shutil.copy(pairs / name / "image/ct.mha", tmp_path / f"{name}.mha") for name in PATIENTS]
    options = {"steps": 2, "sct": True, "preset": PresetName.LEAN}
    train(data, tmp_path / "whole", **options)
    run = Trainer.run
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "run", lambda trainer, _: run(trainer, lambda: 1 / 0))
        train(data, tmp_path / "resumed", **options)
    train(data, tmp_path / "resumed", **options)
    whole, resumed = (torch.load(tmp_path / name / "checkpoint.pt")["model"] for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_paper_takes_its_grid_and_statistics_from_the_pairs(pairs, tmp_path):
    pytest.importorskip("einops")
    train([pairs / PATIENTS[0]], tmp_path, 1, region="thorax", **PAPER)
    config = load_generator(tmp_path / "sct-thorax-2x2x2mm.safetensors").model.config
    hu = read_image(pairs / PATIENTS[0] / "image/ct.mha").values_zyx
    assert (config.hu_mean, config.hu_std) == pytest.approx((hu.mean(), hu.std()), rel=1e-3)


@pytest.mark.slow
def test_paper_learns(pairs, tmp_path):
    """An all-water body is what a generator would give that had learned nothing from the MR."""
    train([pairs], tmp_path, 60, region="thorax", validation_share=0, learning_rate=2e-3, **PAPER)
    hu = read_image(pairs / PATIENTS[2] / "image/ct.mha").values_zyx
    learned = error_hu(CtGenerator.load(tmp_path, region="thorax"), pairs / PATIENTS[2])
    water = np.abs(hu[hu > -1024]).mean()
    print(f"MAE on an unseen patient: {learned:.0f} HU; all water: {water:.0f} HU")
    assert learned < 0.5 * water


def test_each_published_loss_trains_only_its_own_network():
    discriminator, (real, fake) = patch_discriminator(), torch.randn(2, 1, 1, 16, 16, 16)
    body, fake = (real > 0).float(), fake.requires_grad_()
    ours, theirs = sct_task.published_losses(discriminator, real, fake, body, 100)
    expected = 100 * ((fake - real)[real > 0] ** 2).sum() / real.numel() + ((discriminator(fake) - 1) ** 2).mean()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        theirs, (((discriminator(real) - 1) ** 2).mean() + (discriminator(fake) ** 2).mean()) / 2
    )
    for loss, reached in (ours, [True, False]), (theirs, [False, True]):
        gradients = torch.autograd.grad(loss, [fake, discriminator[0].weight], retain_graph=True, allow_unused=True)
        assert [gradient is not None and bool(gradient.any()) for gradient in gradients] == reached


def test_simulated_intensity_does_not_give_hu_away():
    hu = torch.tensor([-1000.0, -870, 1400, 45, -100]).repeat_interleave(12).expand(1, 12, -1).contiguous()
    parts, at = torch.full(hu.shape, OTHER, dtype=torch.uint8), Sampling.of(torch.zeros(1), hu.shape[1:], 2.0)
    draws = torch.stack([tissue_signal(hu, parts, at, np.random.default_rng(seed))[0, 6, 6::12] for seed in range(100)])
    gas, lung, bone, muscle, fat = draws.T
    assert max(gas.median(), lung.median(), bone.median()) < 0.5 * muscle.median() < 0.3 * fat.median()
    for first, second in (gas, lung), (gas, bone), (lung, bone):
        assert 0.05 < (first > second).float().mean() < 0.95


def test_bad_training_data_is_refused_before_anything_is_written(pairs, tmp_path):
    shutil.copytree(pairs / PATIENTS[0] / "image", swapped := tmp_path / "swapped")
    shutil.copy(swapped / "ct.mha", swapped / "mr.mha")
    for data, options, cause in [
        (swapped, {"sct": True}, r"swapped/mr\.mha: voxels: not an MR image"),
        (swapped / "ct.mha", PAPER, "the paper preset trains on pairs only"),
        (pairs / PATIENTS[0], {"sct": True, "region": "abdomen"}, "none of the patients is of the abdomen"),
        (pairs, PAPER | {"window": (32, 32, 32)}, "--window: needs multiples of 32"),
        (pairs, {"region": "thorax"}, "--region: needs --sct"),
    ]:
        with pytest.raises(InputError, match=cause):
            train([data], tmp_path / "output", 1, **options)
    (swapped / "mr.mha").unlink()
    with pytest.raises(InputError, match=r"swapped: a pair needs .* the MR is missing"):
        find_subjects([tmp_path], None)
    assert not (tmp_path / "output").exists()
