"""The dose model that a training run starts from, set to the machine of its labels."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from beam3r.io.files import naming
from beam3r.nets import config as configs
from beam3r.nets.bundle import Bundle, find_bundle, load_bundle
from beam3r.nets.model import DoseModel
from beam3r.training.labels import Label, estimate_dose_scale_gy
from beam3r.training.recipes import Stage
from beam3r.weights import require_used


def starting_bundle(
    training: list[Label],
    held_out: list[Label],
    preset: configs.Preset | None,
    start: Path | None,
    nodes: tuple[int, int, int] | None,
    stage: Stage,
) -> Bundle:
    """Labels may be of several machines if one set of weights can honour them all. The bundle brings the commonest."""
    ((machine, _),) = Counter(label.machine for label in training).most_common(1)
    if preset:
        config = configs.preset(preset, machine.particle)
        lattice, scale_gy = (
            replace(config.lattice, nodes=nodes or config.lattice.nodes),
            estimate_dose_scale_gy(training),
        )
        config = replace(config, beam_model=machine, trained_on=machine, lattice=lattice, dose_scale_gy=scale_gy)
        bundle = Bundle(DoseModel(config), [])
    else:
        require_used(start, [machine.particle])
        bundle = load_bundle(path := find_bundle(start, machine.particle), machine.particle)
        with naming(path):
            # A machine that was edited into the bundle may be meant for labels that record none.
            if any(label.machine_is_assumed for label in training):
                bundle.model.check_machine(bundle.model.config.beam_model)
            if stage in ("network", "far"):  # these leave the transport as it was fitted
                with naming(f"--stage {stage}"):
                    bundle.model.check_machine(machine)
            bundle.model.adopt(machine)
    for label in (*training, *held_out):
        with naming(label.case.folder):
            bundle.model.check_machine(label.machine)
        with naming(label.case.plan_path, label.planned.name):
            bundle.model.check(label.planned.beam, label.machine)
    return bundle
