"""Bringing a bundle from an earlier format version to this one. The dose stays the same."""

import re
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from beam3r.kernels.sweep import GROUPS
from beam3r.machine.catalogue import challenge_machine, vacuum_machine
from beam3r.nets.bundle_file import Provenance
from beam3r.nets.config import ModelConfig
from beam3r.nets.model import DoseModel

SCATTER = "physics.scatter."
BY_SPECTRUM = {
    *(f"physics.{name}" for name in ("spectrum", "edges", "tip_filter", "electrons.constants")),
    *(SCATTER + name for name in ("lobes", "feeds", "fanning")),
}
CHALLENGE_PATIENT = re.compile(r"1(ABB|THB)\d+")


def settings_from_version_2(stored: dict[str, Any], provenance: Provenance) -> dict[str, Any]:
    """Version 3 gave machines air, and records the labels' machine apart from the one that may be edited.

    Earlier labels were all of the challenge's machine, whatever the bundle says, and an analytic dose had no air. A
    network without one has learned what its labels had, and the challenge's own have air.
    """
    particle, patients = stored["particle"], [name for stage in provenance for name in stage.get("patients", [])]
    saw_challenge = any("imported_from" in stage for stage in provenance) or any(map(CHALLENGE_PATIENT.match, patients))
    has_air = saw_challenge and stored["lattice"]["nodes"] is not None
    trained_on = asdict((challenge_machine if has_air else vacuum_machine)(particle))
    return stored | {"beam_model": trained_on | stored["beam_model"], "trained_on": trained_on}


def from_version_2(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Version 3 lets photon constants follow the spectrum. Earlier ones are the first row, which does not."""
    return {name: tensor[None] if name in BY_SPECTRUM else tensor for name, tensor in tensors.items()}


def from_version_1(config: ModelConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Version 2 gave photon physics leaf-tip detail, more scatter lobes and the image's edge. They start silent."""
    if f"{SCATTER}lobes" not in tensors:
        return tensors
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        fresh = DoseModel(config).state_dict()
    added = {name: new for name, new in fresh.items() if name.startswith((SCATTER, "physics.tip_filter"))}
    added[f"{SCATTER}feeds"][:, GROUPS * len(tensors[f"{SCATTER}surroundings.2.bias"]) :] = 0
    added[f"{SCATTER}surroundings.0.weight"][: len(tensors[f"{SCATTER}surroundings.0.bias"])] = 0
    added[f"{SCATTER}fanning"].zero_()
    for name in added.keys() & tensors.keys():
        added[name][tuple(slice(count) for count in tensors[name].shape)] = tensors[name]
    return tensors | added | {"physics.density_beyond": torch.tensor(0.0)}
