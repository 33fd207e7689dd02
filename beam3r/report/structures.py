"""Dose-volume histograms of a label map's structures, and the file that names them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import StringConstraints, TypeAdapter

from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io import schema
from beam3r.io.files import naming
from beam3r.report.layers import Json, category_layer
from beam3r.report.study import on_grid

MAX_STRUCTURES = 1000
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


def describe_structures(labels: Image, names: Mapping[int, str], doses: Mapping[str, Image]) -> Json:
    """Each dose is sampled at the label map's voxels. Code i + 1 of the layer is the i-th structure."""
    inside = labels.values_zyx != 0
    found = labels.values_zyx[inside]
    values, counts = np.unique(found, return_counts=True)
    _check(values)
    codes_zyx = np.zeros(inside.shape, np.uint16)
    codes_zyx[inside] = codes = (np.searchsorted(values, found) + 1).astype(np.uint16)
    order = np.argsort(codes, kind="stable")

    voxel_cm3 = float(np.prod(labels.grid.spacing_xyz_mm)) / 1000
    structures: list[Json] = [
        {"label": label, "name": names.get(label) or f"Label {label}", "volume_cm3": count * voxel_cm3}
        for label, count in zip(map(int, values), counts.tolist(), strict=True)
    ]
    for role, dose in doses.items():
        grouped = on_grid(dose, labels.grid, outside=np.nan)[inside][order]
        for structure, voxels_gy in zip(structures, np.split(grouped, counts.cumsum()[:-1]), strict=True):
            structure[role] = _histogram(voxels_gy)
    return {"list": structures, "layer": category_layer(Image(labels.grid, codes_zyx))}


def _check(values: np.ndarray) -> None:
    if not len(values):
        raise InputError("voxels: the label map has no structure; every voxel is 0")
    if len(odd := values[(values < 0) | (values % 1 != 0)]):
        raise InputError(f"voxels: a label map holds whole numbers from 0 up, got {odd[0]:g}")
    if len(values) > MAX_STRUCTURES:
        raise InputError(f"voxels: {len(values):,} labels are more than the limit of {MAX_STRUCTURES:,} structures")


def _histogram(voxels_gy: np.ndarray) -> Json:
    """Voxels beyond the dose's grid come as NaN. They count as 0 Gy, and the page says how many there are."""
    ascending_gy = np.sort(np.nan_to_num(voxels_gy.astype(np.float64)))
    levels_gy = np.linspace(0, ascending_gy[-1], DVH_BINS + 1)
    covered_gy = np.percentile(ascending_gy, np.subtract(100, COVERED_PERCENT))
    volume_percent = 100 - 100 * np.searchsorted(ascending_gy, levels_gy) / len(ascending_gy)
    return {
        "min_gy": ascending_gy[0],
        "mean_gy": ascending_gy.mean(),
        "max_gy": ascending_gy[-1],
        **{f"d{percent}_gy": dose_gy for percent, dose_gy in zip(COVERED_PERCENT, covered_gy, strict=True)},
        "outside_percent": 100 * np.isnan(voxels_gy).mean(),
        "bin_gy": levels_gy[1],
        "volume_percent": [*volume_percent.round(2).tolist(), 0],
    }
