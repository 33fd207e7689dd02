import os
import subprocess
import sys

import pytest
import torch

from beam3r.cli.train import PresetName, StageName, train
from beam3r.errors import InputError
from beam3r.nets.bundle import find_bundle, load_bundle
from beam3r.training import soap
from beam3r.training.labels import Scorer, find_labels
from beam3r.training.trainer import Trainer

pytest.importorskip("accelerate")
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

PAPER = {"preset": PresetName.PAPER, "nodes": (24, 16, 16), "batch": 1}
# Accelerate joins a group that exists. Meeting through a file keeps every socket on the loopback interface.
# As in the command itself, torch._dynamo must be imported before the group is made.
JOIN_AND_TRAIN = """
import os, sys, torch._dynamo, torch.distributed, beam3r.cli
torch.distributed.init_process_group("gloo", sys.argv[1], rank=int(os.environ["RANK"]), world_size=2)
beam3r.cli.main(sys.argv[2:])
"""


def bundle(folder, particle="proton"):
    return load_bundle(find_bundle(folder, particle), particle)


def last_weights(folder):
    return torch.load(folder / "checkpoint.pt")["model"]


def logged(folder, tag):
    return events.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(tag)


@torch.no_grad()
def mean_loss(model, folder):
    scorer = Scorer(model, torch.device("cpu"))
    return torch.stack([scorer.loss(label) for label in find_labels([folder])]).mean()


def interrupt(monkeypatch, step, *arguments, **options):
    run = Trainer.run

    def run_until_step(trainer, _):
        def stop():
            if trainer.step == step:
                raise KeyboardInterrupt

        run(trainer, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run", run_until_step)
        train(*arguments, **options)


@pytest.mark.parametrize(("particle", "added"), [("photon", ".gate"), ("proton", ".bragg_head.2.")])
def test_paper_learns_and_adds_its_last_part_in_the_second_stage(particle, added, request, tmp_path):
    labels, base, full = request.getfixturevalue(f"{particle}_labels"), tmp_path / "base", tmp_path / "full"
    train([labels], base, 40, stage=StageName.BASE, learning_rate=5e-4, validation_share=0, **PAPER)
    first = bundle(base, particle).model
    learned, parts = mean_loss(first, labels), [p for name, p in first.named_parameters() if added in name]
    assert len(parts) == 2
    assert not any(part.any() for part in parts)

    # The best constant dose is what a network would give that had learned nothing from its inputs.
    last, constants = first.network.decoder[-1].conv, []
    torch.nn.init.zeros_(last.weight)
    first.network.plane_gain = None
    for level in torch.arange(0, 0.6, 0.1):
        torch.nn.init.constant_(last.bias, level)
        constants.append(mean_loss(first, labels))
    assert learned < 0.5 * min(constants)

    train([labels], full, 2, start=base, batch=1, validation_share=0)
    second = bundle(full, particle)
    assert all(p.any() for name, p in second.model.named_parameters() if added in name)
    assert [record["stage"] for record in second.provenance] == ["base", "full"]


def test_fine_tuning_lowers_the_loss_and_records_the_run(proton_labels, tmp_path):
    train([proton_labels], tmp_path, 12)
    shipped, tuned = bundle(None), bundle(tmp_path)
    assert mean_loss(tuned.model, proton_labels) < 0.8 * mean_loss(shipped.model, proton_labels)

    *history, record = tuned.provenance
    assert history == shipped.provenance
    assert sorted([record["patients"], record["validation_patients"]]) == [["ann"], ["bob"]]
    assert [event.step for event in logged(tmp_path, "loss/training")] == list(range(1, 13))
    best = min(logged(tmp_path, "loss/validation"), key=lambda event: event.value)
    assert (record["kept_step"], record["validation_loss"]) == (best.step, pytest.approx(best.value))


@pytest.mark.parametrize("options", [{}, PAPER], ids=["lean", "paper"])
def test_interrupted_run_resumes_to_the_same_bits(options, proton_labels, tmp_path, monkeypatch):
    monkeypatch.setattr(soap, "REFRESH_STEPS", 3)  # so that the checkpoint holds rotated bases
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train([proton_labels], whole, 7, **options)
    interrupt(monkeypatch, 5, [proton_labels], resumed, 7, **options)
    assert torch.load(resumed / "checkpoint.pt")["progress"][0] == 4
    train([proton_labels], resumed, 7, **options)
    torch.testing.assert_close(last_weights(resumed), last_weights(whole), rtol=0, atol=0)
    torch.testing.assert_close(bundle(resumed).model.state_dict(), bundle(whole).model.state_dict(), rtol=0, atol=0)


def test_changed_settings_are_refused_on_resuming(proton_labels, tmp_path):
    settings = {"labels": [proton_labels], "output": tmp_path, "steps": 1, "validation_share": 0, **PAPER}
    train(**settings)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    for key, value in {
        "steps": 2,
        "batch": 2,
        "learning_rate": 0.5,
        "seed": 1,
        "stage": StageName.BASE,
        "nodes": (32, 16, 16),
        "labels": [proton_labels / "ann--000"],
    }.items():
        with pytest.raises(InputError, match=rf"checkpoint\.pt: this run began with other {key};"):
            train(**settings | {key: value})
    assert (tmp_path / "checkpoint.pt").read_bytes() == before

    (tmp_path / "checkpoint.pt").unlink()
    with pytest.raises(InputError, match=r"proton\.safetensors: training would overwrite it"):
        train(**settings)


def test_two_processes_give_the_weights_of_one(proton_labels, tmp_path, monkeypatch):
    """They take over from a checkpoint, which covers resuming too. An odd batch splits unevenly."""
    one, two = tmp_path / "one", tmp_path / "two"
    train([proton_labels], one, 4, batch=3)
    interrupt(monkeypatch, 1, [proton_labels], two, 4, batch=3)
    start = last_weights(two)

    command = [sys.executable, "-c", JOIN_AND_TRAIN, (tmp_path / "meeting").as_uri()]
    command += ["train", proton_labels, "-o", two, "--steps", "4", "--batch", "3"]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    def moved(folder):
        return torch.cat([(value - start[name]).flatten() for name, value in last_weights(folder).items()])

    # The optimiser normalises each gradient, which magnifies the rounding of those near zero.
    assert (moved(two) - moved(one)).norm() < 1e-3 * moved(one).norm()
    assert bundle(two).provenance[-1]["device"] == "2 x cpu"
