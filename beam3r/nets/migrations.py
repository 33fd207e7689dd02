"""Bringing the tensors of a bundle from an earlier format version to this one. The dose stays the same."""

import torch
from torch import Tensor

from beam3r.kernels.sweep import GROUPS
from beam3r.nets.config import ModelConfig
from beam3r.nets.model import DoseModel

SCATTER = "physics.scatter."


def from_version_1(config: ModelConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Version 2 gave photon physics leaf-tip detail, more scatter lobes and the image's edge. They start silent."""
    if f"{SCATTER}lobes" not in tensors:
        return tensors
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        fresh = DoseModel(config).state_dict()
    added = {name: new for name, new in fresh.items() if name.startswith((SCATTER, "physics.tip_filter"))}
    added[f"{SCATTER}feeds"][GROUPS * len(tensors[f"{SCATTER}surroundings.2.bias"]) :] = 0
    added[f"{SCATTER}surroundings.0.weight"][: len(tensors[f"{SCATTER}surroundings.0.bias"])] = 0
    added[f"{SCATTER}fanning"].zero_()
    for name in added.keys() & tensors.keys():
        added[name][tuple(slice(count) for count in tensors[name].shape)] = tensors[name]
    return tensors | added | {"physics.density_beyond": torch.tensor(0.0)}
