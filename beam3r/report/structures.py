"""Dose-volume histograms of a label map's structures, and the file that names them."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import StringConstraints, TypeAdapter

from beam3r.errors import InputError
from beam3r.evaluation.structure_dose import covered, dose_to_volume_gy, uncovered_percent, voxel_doses_gy
from beam3r.geometry.grid import Image
from beam3r.io import schema
from beam3r.io.files import naming
from beam3r.io.label_maps import LabelMap, Structure
from beam3r.report.layers import Json, category_layer

DVH_BINS = 250  # up to each structure's own maximum
COVERED_PERCENT = (98, 95, 50, 2)

_NAMES = TypeAdapter(dict[int, Annotated[str, StringConstraints(max_length=200)]])


def read_names(path: Path, labels_path: Path) -> dict[int, str]:
    """`{"1": "spleen"}`, or one such object for each of several label maps, under the map's name."""
    with naming(path):
        raw = schema.load_json(path)
        groups = {key: found for key, value in _items(raw) if (found := _by_label(value))}
        stem = Path(labels_path.name.removesuffix(".gz")).stem
        names = _by_label(raw) or groups.get(stem)
        if not names and len(groups) > 1:
            raise InputError(f"{stem}: missing; the file has names for {', '.join(map(repr, groups)):.200}")
        if not names and not groups:
            raise InputError('top level: expected names by label, such as {"1": "spleen"}')
        return schema.validate(_NAMES, names or groups.popitem()[1])


def _items(raw: object) -> Iterable[tuple[str, object]]:
    return raw.items() if isinstance(raw, dict) else ()


def _by_label(raw: object) -> dict[str, object]:
    """Other keys, such as a comment, are passed over."""
    return {key: name for key, name in _items(raw) if key.strip().isdecimal() and not isinstance(name, dict)}


def describe_structures(labels: LabelMap, doses: Mapping[str, Image]) -> Json:
    """In each of the layers, code i + 1 is the i-th structure."""
    return {"list": [_describe(structure, doses) for structure in labels.structures], "layers": _layers(labels)}


def _describe(structure: Structure, doses: Mapping[str, Image]) -> Json:
    """Each dose over what it covers. If they cover different parts, `shared` has both over their common part."""
    name = structure.name or f"Label {structure.label}"
    row: Json = {"label": structure.label, "name": name, "volume_cm3": structure.volume_cm3}
    doses_gy = {role: voxel_doses_gy(structure, dose) for role, dose in doses.items()}
    for role, voxels_gy in doses_gy.items():
        row[role] = _histogram(*covered(voxels_gy)) | {"outside_percent": uncovered_percent(voxels_gy)}
    if "reference" in doses and (np.isnan(doses_gy["dose"]) != np.isnan(doses_gy["reference"])).any():
        shared_gy = covered(*doses_gy.values())
        row["shared"] = dict(zip(doses, map(_histogram, shared_gy), strict=True))
        row["shared"]["volume_cm3"] = structure.volume_cm3 * len(shared_gy[0]) / len(structure.voxels)
    return row


def _layers(labels: LabelMap) -> list[Json]:
    """As few as keep overlapping structures apart."""
    layers = []
    for grid in labels.grids:
        waiting = {code: each.voxels for code, each in enumerate(labels.structures, 1) if each.grid == grid}
        while waiting:
            codes = np.zeros(math.prod(grid.shape_zyx), np.uint16)
            for code, voxels in list(waiting.items()):
                if not codes[voxels].any():
                    codes[waiting.pop(code)] = code
            layers.append(category_layer(Image(grid, codes.reshape(grid.shape_zyx))))
    return layers


def _histogram(voxels_gy: np.ndarray) -> Json:
    """Without voxels, every figure is None and the curve is empty."""
    keys = "min_gy", "mean_gy", "max_gy", *(f"d{percent}_gy" for percent in COVERED_PERCENT)
    if not voxels_gy.size:
        return dict.fromkeys(keys) | {"bin_gy": 0, "volume_percent": []}
    ascending_gy = np.sort(voxels_gy)
    levels_gy = np.linspace(0, ascending_gy[-1], DVH_BINS + 1)
    covered_gy = (dose_to_volume_gy(ascending_gy, percent) for percent in COVERED_PERCENT)
    figures = ascending_gy[0], ascending_gy.mean(), ascending_gy[-1], *covered_gy
    volume_percent = 100 - 100 * np.searchsorted(ascending_gy, levels_gy) / len(ascending_gy)
    curve = {"bin_gy": levels_gy[1], "volume_percent": [*volume_percent.round(2).tolist(), 0]}
    return dict(zip(keys, figures, strict=True)) | curve
