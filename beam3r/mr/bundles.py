"""Generator bundles: their names, which of a folder's are used, and their content."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from beam3r.errors import InputError
from beam3r.io.files import naming
from beam3r.mr.config import GeneratorConfig
from beam3r.mr.networks import GeneratorModel, build_model
from beam3r.nets import bundle_file
from beam3r.settings import with_tuples
from beam3r.weights import find_bundles

NAME = re.compile(r"sct(?:-(?P<region>thorax|abdomen))?(?:-[\d.x]+mm)?\.safetensors")
KIND, FORMAT_VERSION = "sct", 1


@dataclasses.dataclass(frozen=True)
class GeneratorBundle:
    model: GeneratorModel
    provenance: list[dict[str, Any]]  # one record for each stage of training, oldest first


def generator_path(folder: Path, config: GeneratorConfig) -> Path:
    """The paper preset has a model for each grid, as well as for each region."""
    voxel = "x".join(f"{mm:.3g}" for mm in config.voxel_xyz_mm) + "mm" if config.preset == "paper" else None
    return folder / ("-".join(filter(None, (KIND, config.region, voxel))) + ".safetensors")


def generators_by_region(folder: Path | None) -> dict[str | None, list[Path]]:
    found: dict[str | None, list[Path]] = {}
    for path in find_bundles(folder, "sct"):
        if not (match := NAME.fullmatch(path.name)):
            raise InputError(f"{path}: a generator's name is sct[-thorax|-abdomen][-XxYxZmm].safetensors")
        found.setdefault(match["region"], []).append(path)
    return found


def find_generators(folder: Path | None, region: str | None) -> list[Path]:
    """The region's own generators, or else those for any region."""
    found = generators_by_region(folder)
    if paths := found.get(region) or found.get(None):
        return paths
    place, known = next(iter(found.values()))[0].parent, " and ".join(map(str, found))
    raise InputError(f"{place}: region: there are generators for {known} only, got {region or 'no region'}")


def save_generator(path: Path, bundle: GeneratorBundle) -> None:
    """Lean weights are stored in half precision, which changes HU by less than one."""
    config, tensors = bundle.model.config, bundle.model.state_dict()
    if config.preset == "lean":
        tensors = {name: value.half() if value.ndim > 1 else value for name, value in tensors.items()}
    bundle_file.write(path, FORMAT_VERSION, {"kind": KIND, **dataclasses.asdict(config)}, tensors, bundle.provenance)


def load_generator(path: Path) -> GeneratorBundle:
    with naming(path):
        model, provenance = bundle_file.read(path, FORMAT_VERSION, _model)
        if (match := NAME.fullmatch(path.name)) and match["region"] and match["region"] != model.config.region:
            raise InputError(f"region: the name says {match['region']}, the content {model.config.region or 'any'}")
    return GeneratorBundle(model, provenance)


def _model(_: int, stored: dict[str, Any], tensors: dict[str, Tensor], __: bundle_file.Provenance) -> GeneratorModel:
    if stored.pop("kind", None) != KIND:
        raise InputError("kind: expected a synthetic-CT generator, got dose weights")
    model = build_model(GeneratorConfig(**with_tuples(stored)))
    model.load_state_dict(tensors)
    return model
