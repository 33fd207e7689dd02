"""Weight bundles: one safetensors file that holds a model's tensors and everything they were trained for."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from beam3r.errors import InputError
from beam3r.io.files import naming
from beam3r.machine.catalogue import Machine, machine_from
from beam3r.nets import bundle_file
from beam3r.nets.config import LatticeConfig, Layer, ModelConfig, NetworkConfig, Spectra
from beam3r.nets.domain import field_gap_tesla
from beam3r.nets.migrations import from_version_1, from_version_2, settings_from_version_2
from beam3r.nets.model import DoseModel
from beam3r.plan.beams import Particle
from beam3r.settings import with_tuples
from beam3r.weights import find_bundles

FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Bundle:
    model: DoseModel
    provenance: list[dict[str, Any]]  # one record for each stage of training, oldest first


def bundle_path(folder: Path, particle: Particle) -> Path:
    return folder / f"{particle}.safetensors"


def find_bundle(folder: Path | None, particle: Particle) -> Path:
    return find_bundles(folder, particle)[0]


def choose_bundle(folder: Path | None, machines: Sequence[Machine]) -> tuple[Path, Bundle]:
    """The first bundle that can honour these machines of one particle, or else the nearest one to train from."""
    particle, refusing = machines[0].particle, []
    for path in find_bundles(folder, particle):
        bundle = load_bundle(path, particle)
        try:
            for machine in machines:
                bundle.model.check_machine(machine)
        except InputError:
            refusing.append((path, bundle))
        else:
            return path, bundle

    def distance(candidate: tuple[Path, Bundle]) -> tuple[bool, bool, float]:
        config = candidate[1].model.config
        gap_tesla = field_gap_tesla(machines[0], config.trained_on)
        return gap_tesla > 0, not config.linear, gap_tesla

    return min(refusing, key=distance)


def save_bundle(path: Path, bundle: Bundle) -> None:
    config = bundle.model.config
    settings = {"particle": config.particle, **dataclasses.asdict(config)}
    bundle_file.write(path, FORMAT_VERSION, settings, bundle.model.state_dict(), bundle.provenance)


def load_bundle(path: Path, particle: Particle) -> Bundle:
    with naming(path):
        model, provenance = bundle_file.read(path, FORMAT_VERSION, _model)
        if model.config.particle != particle:
            raise InputError(f"particle: expected {particle} weights, got {model.config.particle} weights")
    return Bundle(model, provenance)


def _model(
    version: int, stored: dict[str, Any], tensors: dict[str, Tensor], provenance: bundle_file.Provenance
) -> DoseModel:
    model = DoseModel(_config(settings_from_version_2(stored, provenance) if version < 3 else stored))
    tensors = from_version_2(tensors) if version < 3 else tensors
    model.load_state_dict(from_version_1(model.config, tensors) if version == 1 else tensors)
    return model


def _config(stored: dict[str, Any]) -> ModelConfig:
    """Unknown and missing keys raise TypeError."""
    particle = stored.pop("particle")
    layers = {part: tuple(Layer(**layer) for layer in stored["network"][part]) for part in ("encoder", "decoder")}
    parts: dict[str, Any] = {
        **{key: machine_from(stored[key] | {"particle": particle}) for key in ("beam_model", "trained_on")},
        "spectra": stored.get("spectra") and Spectra(**stored["spectra"]),
        "lattice": LatticeConfig(**with_tuples(stored["lattice"])),
        "network": NetworkConfig(**stored["network"] | layers),
    }
    return ModelConfig(**stored | parts)
