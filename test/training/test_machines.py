"""Weights take the machine of their labels, and no other."""

import shutil
from dataclasses import replace

import pytest

import beam3r
from beam3r.cli.train import StageName, train
from beam3r.io.machines import write_machine
from beam3r.machine import challenge_machine
from beam3r.nets.bundle import find_bundle, load_bundle, save_bundle

pytest.importorskip("accelerate")

STRONG = replace(challenge_machine("photon"), name="strong", field_z_tesla=3.0)


def relabelled(labels, folder, *machines):
    for index, case in enumerate(sorted(shutil.copytree(labels, folder / "labels").iterdir())):
        write_machine(case / "machine.json", machines[index % len(machines)])
    return folder / "labels"


def test_labels_of_another_field_give_linear_weights_that_bring_it(photon_labels, tmp_path):
    train([relabelled(photon_labels, tmp_path, STRONG)], tmp_path / "run", 2)
    config = load_bundle(find_bundle(tmp_path / "run", "photon"), "photon").model.config
    assert config.linear and config.beam_model == config.trained_on == STRONG
    ct, plan = (photon_labels / "ann--000" / name for name in ("image/ct.mha", "ann--000.json"))
    assert beam3r.DoseCalculator(ct, weights=tmp_path / "run").made_with(plan)["field"] == "3 T along +z"
    with pytest.raises(beam3r.InputError, match="field_z_tesla: the weights were trained for 3 T"):
        beam3r.DoseCalculator(ct, machine="doserad2026-photon", weights=tmp_path / "run").dose(plan)


def test_labels_of_two_fields_are_refused(photon_labels, tmp_path):
    labels = relabelled(photon_labels, tmp_path, STRONG, challenge_machine("photon"))
    with pytest.raises(beam3r.InputError, match=r"--00\d: .*field_z_tesla"):
        train([labels], tmp_path / "run", 2)
    assert not (tmp_path / "run").exists()


def test_a_stage_that_leaves_the_transport_cannot_learn_another_field(photon_labels, tmp_path):
    with pytest.raises(beam3r.InputError, match=r"--stage network: .*field_z_tesla"):
        train([relabelled(photon_labels, tmp_path, STRONG)], tmp_path / "run", 2, stage=StageName.NETWORK)


def test_an_edited_bundle_does_not_say_what_machine_labels_are_of(photon_labels, tmp_path):
    bundle = load_bundle(find_bundle(None, "photon"), "photon")
    bundle.model.config = replace(bundle.model.config, beam_model=STRONG)
    save_bundle(tmp_path / "edited/photon.safetensors", bundle)
    with pytest.raises(beam3r.InputError, match=r"photon.safetensors: .*field_z_tesla"):
        train([photon_labels], tmp_path / "run", 2, start=tmp_path / "edited")
