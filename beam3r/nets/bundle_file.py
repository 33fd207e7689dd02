"""The file format of all bundles: safetensors, with a version, settings, provenance and a checksum."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from beam3r.errors import InputError
from beam3r.io.files import Staging, require_file, writing

Provenance = list[dict[str, Any]]


def _digest(config: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(config.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def fingerprint(model: nn.Module) -> str:
    """Names a set of weights, wherever its file lies and whatever it is called."""
    return _digest("", _on_host(model.state_dict()))[:12]


def _on_host(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}


def write(
    path: Path, version: int, config: dict[str, Any], state: Mapping[str, Tensor], provenance: Provenance
) -> None:
    tensors, settings = _on_host(state), json.dumps(config)
    metadata = {
        "format_version": str(version),
        "config": settings,
        "provenance": json.dumps(provenance),
        "sha256": _digest(settings, tensors),
    }
    with Staging() as staging, writing(path):
        staging.add(path).write_bytes(safetensors.torch.save(tensors, metadata))


def read[Model: nn.Module](
    path: Path, newest_version: int, build: Callable[[int, dict[str, Any], dict[str, Tensor], Provenance], Model]
) -> tuple[Model, Provenance]:
    """`build` makes the model of the stored format version, settings, tensors and provenance."""
    require_file(path)
    try:
        with safetensors.safe_open(path, "pt") as stored:
            metadata, names = stored.metadata() or {}, stored.keys()
            tensors = {name: stored.get_tensor(name) for name in names}
        if (version := metadata["format_version"]) not in map(str, range(1, newest_version + 1)):
            known = "version 1" if newest_version == 1 else f"versions 1 to {newest_version}"
            raise InputError(f"format_version: this release reads {known}, got {version}")
        if metadata["sha256"] != _digest(metadata["config"], tensors):
            raise InputError("sha256: the bundle is damaged; its content does not match its checksum")
        provenance = json.loads(metadata["provenance"])
        model = build(int(version), json.loads(metadata["config"]), tensors, provenance)
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"not a whole BEAM3R weight bundle ({type(error).__name__}: {error})") from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError("the weights are not all finite")
    return model.eval(), provenance
