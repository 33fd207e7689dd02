"""Weight bundles: one safetensors file that holds a model's tensors and everything they were trained for."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from beam3r.errors import InputError
from beam3r.io.files import Staging, naming, require_file, writing
from beam3r.nets.config import LatticeConfig, Layer, ModelConfig, NetworkConfig
from beam3r.nets.model import DoseModel
from beam3r.paths import SHIPPED_WEIGHTS
from beam3r.plan.beam_model import PhotonBeamModel, ProtonBeamModel, with_tuples
from beam3r.plan.beams import Particle

FORMAT_VERSION = 1
PLATFORM_WEIGHTS = Path("/opt/ml/model")


@dataclasses.dataclass(frozen=True)
class Bundle:
    model: DoseModel
    provenance: list[dict[str, Any]]  # one record for each stage of training, oldest first


def bundle_path(folder: Path, particle: Particle) -> Path:
    return folder / f"{particle}.safetensors"


def find_bundle(folder: Path | None, particle: Particle) -> Path:
    """Without a folder, the platform's model upload is used if it has this particle, and else the shipped weights."""
    if folder is None:
        folder = PLATFORM_WEIGHTS if bundle_path(PLATFORM_WEIGHTS, particle).exists() else SHIPPED_WEIGHTS
    return bundle_path(folder, particle)


def _digest(config: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(config.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def save_bundle(path: Path, bundle: Bundle) -> None:
    config = bundle.model.config
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in bundle.model.state_dict().items()}
    settings = json.dumps({"particle": config.particle, **dataclasses.asdict(config)})
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "config": settings,
        "provenance": json.dumps(bundle.provenance),
        "sha256": _digest(settings, tensors),
    }
    with Staging() as staging, writing(path):
        staging.add(path).write_bytes(safetensors.torch.save(tensors, metadata))


def load_bundle(path: Path, particle: Particle) -> Bundle:
    with naming(path):
        require_file(path)
        try:
            with safetensors.safe_open(path, "pt") as stored:
                metadata, names = stored.metadata() or {}, stored.keys()
                tensors = {name: stored.get_tensor(name) for name in names}
            if (version := metadata["format_version"]) != str(FORMAT_VERSION):
                raise InputError(f"format_version: this release reads version {FORMAT_VERSION}, got {version}")
            if metadata["sha256"] != _digest(metadata["config"], tensors):
                raise InputError("sha256: the bundle is damaged; its content does not match its checksum")
            model = DoseModel(_config(json.loads(metadata["config"])))
            model.load_state_dict(tensors)
            provenance = json.loads(metadata["provenance"])
        except InputError:
            raise
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"not a whole BEAM3R weight bundle ({type(error).__name__}: {error})") from error
        if model.config.particle != particle:
            raise InputError(f"particle: expected {particle} weights, got {model.config.particle} weights")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError("the weights are not all finite")
    return Bundle(model.eval(), provenance)


def _config(stored: dict[str, Any]) -> ModelConfig:
    """Unknown and missing keys raise TypeError."""
    machine = {"photon": PhotonBeamModel, "proton": ProtonBeamModel}[stored.pop("particle")]
    layers = {part: tuple(Layer(**layer) for layer in stored["network"][part]) for part in ("encoder", "decoder")}
    parts = {
        "beam_model": machine(**with_tuples(stored["beam_model"])),
        "lattice": LatticeConfig(**with_tuples(stored["lattice"])),
        "network": NetworkConfig(**stored["network"] | layers),
    }
    return ModelConfig(**stored | parts)
