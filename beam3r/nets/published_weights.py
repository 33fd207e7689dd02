"""Reading the checkpoints that the authors of BEAM3R released, and their dose models as bundles of the paper preset."""

import hashlib
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from beam3r.errors import InputError
from beam3r.io.files import naming, require_file
from beam3r.nets.bundle import Bundle
from beam3r.nets.config import preset
from beam3r.nets.model import DoseModel
from beam3r.plan.beams import Particle

Shape = tuple[int, ...]

WRAPPER_KEY, GENERATOR_WRAPPER_KEY = "model_state_dict", "GENERATOR_MODEL_STATE"
# How our names start, and theirs. They count activations as layers.
PREFIXES = {
    **{f"{part}.{i}.conv": f"{part}.{2 * i}" for part in ("encoder", "decoder") for i in range(4)},
    **{f"mixes.{i}": f"spatial_{place}" for i, place in enumerate(("pre", "mid", "post"))},
    **{f"plane_gain.{i}": f"slice_scaler.mlp.{i + 1}" for i in (0, 2, 4)},
    "passes.0.outward": "blocks",
    "passes.0.inward": "blocks_bwd",
    "passes.0.gate": "bwd_gate",
    "passes.1.outward": "blocks2",
    "passes.1.inward": "blocks2_bwd",
    "passes.1.gate": "bwd_gate2",
    "depth_conv": "temporal_conv.conv",
    "prefix.constants": "prefix_enc",
    "prefix.energy": "energy_token_embedding",
    "bragg_head": "proton_output_refiner.residual",
}
ONLY_IN: dict[Particle, str] = {
    "photon": r"bwd_gate|blocks2?_bwd\.",
    "proton": r"prefix_enc|energy_token_embedding\.|slice_scaler\.|proton_output_refiner\.",
}


def import_checkpoint(path: Path) -> Bundle:
    with naming(path):
        theirs = read_state(path)
    return import_dose_model(path, theirs)


def import_dose_model(path: Path, theirs: dict[str, object]) -> Bundle:
    """A checkpoint holds no lattice, energy table or dose scale, so those are the preset's published ones."""
    with naming(path):
        particle = _particle(theirs)
        model = DoseModel(preset("paper", particle))
        load_published(model.network, theirs, f"{particle} network", _published)
    return Bundle(model.eval(), [import_record(path)])


def load_published(
    network: nn.Module,
    theirs: dict[str, object],
    title: str,
    published: Callable[[str, Shape], tuple[str, Shape]] = lambda name, shape: (name, shape),
) -> None:
    """Load every tensor and no other. `published` gives their key and shape for one of ours."""
    left, ours = dict(theirs), {}
    for name, target in network.state_dict().items():
        key, shape = published(name, tuple(target.shape))
        if key not in left:
            raise InputError(f"{key}: missing; the published {title} has it")
        ours[name] = _checked(key, left.pop(key), shape, target.is_floating_point()).reshape(target.shape)
    if left:
        raise InputError(f"{next(iter(left))}: not part of the published {title}")
    network.load_state_dict(ours)


def import_record(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        return {"imported_from": path.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def read_state(path: Path) -> dict[str, object]:
    require_file(path)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            stored = torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            cause = "it is damaged, of another format, or holds objects that only running its code could load"
            raise InputError(f"not a PyTorch checkpoint of plain tensors; {cause}") from error
    if isinstance(stored, dict):
        stored = stored.get(WRAPPER_KEY, stored.get(GENERATOR_WRAPPER_KEY, stored))
    if not isinstance(stored, dict):
        raise InputError(f"expected a state dict, flat or under {WRAPPER_KEY}, got {type(stored).__name__}")
    return {str(key): value for key, value in stored.items()}


def _particle(theirs: dict[str, object]) -> Particle:
    """By majority, so that one stray key is reported as that."""
    votes = {particle: sum(bool(re.match(start, key)) for key in theirs) for particle, start in ONLY_IN.items()}
    if not any(votes.values()):
        raise InputError(
            "not one of the published dose checkpoints: it has neither bwd_gate (photon) nor prefix_enc (proton)"
        )
    return max(votes, key=votes.__getitem__)


def _published(name: str, shape: Shape) -> tuple[str, Shape]:
    """Their key and shape for one of our tensors. The shapes differ only by axes of length one."""
    start = next(start for start in PREFIXES if name.startswith(start))
    shape = {"depth_conv.weight": shape[:-1], "prefix.constants": (1, *shape, 1, 1)}.get(name, shape)
    return PREFIXES[start] + name.removeprefix(start), shape


def _checked(key: str, value: object, shape: Shape, floating: bool) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point() == floating):
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{key}: expected {'a floating-point' if floating else 'an integer'} tensor, got {found}")
    if value.shape != shape:
        raise InputError(f"{key}: expected shape {shape}, got {tuple(value.shape)}")
    if not value.float().isfinite().all():
        raise InputError(f"{key}: the values are not all finite")
    return value
