"""Structures as other tools save them: a label map, layers of them in one file, or a folder with a mask for each."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.geometry.sampling import sample
from beam3r.io.files import naming
from beam3r.io.identity import Identity, identity_of
from beam3r.io.image_files import image_files
from beam3r.io.images import FORMATS, read_layers

MAX_STRUCTURES = 1000
ROUNDING = 1e-3  # of a label that has been through floating point
SCALE_STEPS, WORST_SCALED_MISS = 254, 0.45  # NIfTI writers spread the labels' range over a type as small as a byte

Segment = tuple[str, int, int]  # its name, layer and label


@dataclass(frozen=True, eq=False)
class Structure:
    """`voxels` are flat indices into its own grid. `name` is empty if it has none."""

    label: int
    name: str
    grid: Grid
    voxels: np.ndarray

    @property
    def volume_cm3(self) -> float:
        return len(self.voxels) * math.prod(self.grid.spacing_xyz_mm) / 1000

    @property
    def centroid_mm(self) -> np.ndarray:
        return self.grid.to_mm([index.mean() for index in np.unravel_index(self.voxels, self.grid.shape_zyx)[::-1]])


@dataclass(frozen=True, eq=False)
class LabelMap:
    """Structures with distinct labels, none of them empty. They may overlap."""

    structures: list[Structure]
    identity: Identity | None = None

    def __post_init__(self) -> None:
        if not self.structures:
            raise InputError("voxels: the label map has no structure; every voxel is 0")
        _require_few(len(self.structures))

    @classmethod
    def of(cls, image: Image) -> Self:
        return cls(_structures(image), identity_of(image))

    @property
    def grids(self) -> list[Grid]:
        return list(dict.fromkeys(structure.grid for structure in self.structures))

    def named(self, names: Mapping[int, str]) -> Self:
        return replace(self, structures=[replace(s, name=names.get(s.label) or s.name) for s in self.structures])

    def target(self, wanted: int | str) -> Structure:
        """The structure with this label, or with this name in any case."""
        if isinstance(wanted, str):
            key, found = "name", [s for s in self.structures if s.name and s.name.casefold() == wanted.casefold()]
        else:
            key, found = "label", [s for s in self.structures if s.label == wanted]
        if len(found) == 1:
            return found[0]
        cause = f"{len(found)} structures have" if found else "no structure has"
        listed = ", ".join(f"{s.label} {s.name}".strip() for s in found or self.structures)
        raise InputError(f"target: {cause} the {key} {wanted!r}; there are {listed:.200}")


def read_label_map(path: Path) -> LabelMap:
    """A file's labels stay where they tell its structures apart. Otherwise these are numbered in order, from 1."""
    if (files := _members(path)) == [path]:
        structures, identity = _read_structures(path)
    else:
        structures, identity = [], None
        for file in files:
            held, _ = _read_structures(file)
            stem = Path(file.name.removesuffix(".gz")).stem
            structures += [replace(s, name=s.name or (f"{stem} {s.label}" if held[1:] else stem)) for s in held]
        structures = _numbered(structures)
    with naming(path):
        return LabelMap([structure for structure in structures if len(structure.voxels)], identity)


def label_or_name(text: str | None) -> int | str | None:
    """A structure as the command line gives it."""
    return int(text) if text and text.isdecimal() else text


def label_map_files(path: Path | None) -> Iterator[Path]:
    """All that a label map is read from, if there is one."""
    return image_files(*(_members(path) if path else ()))


def mask_layers(path: Path) -> Iterator[Image]:
    """Every layer of a label map, one file at a time."""
    for file in _members(path):
        yield from _read_layers(file)[0]


def mask_on_grid(layer: Image, grid: Grid) -> np.ndarray:
    """Whether each voxel's centre lies in a voxel that is not 0. The values need not be labels."""
    whole_zyx = _whole_numbers(layer.values_zyx)
    inside_zyx = (layer.values_zyx if whole_zyx is None else whole_zyx) != 0
    return sample(Image(layer.grid, inside_zyx), grid, nearest=True) > 0


def _members(path: Path) -> list[Path]:
    """The images in a folder of masks, in the order of their names. Anything else stands for itself."""
    visible = sorted(path.glob("[!.]*"), key=lambda file: file.name) if path.is_dir() else []
    return [file for file in visible if file.name.lower().endswith(tuple(FORMATS))] or [path]


def _read_structures(path: Path) -> tuple[list[Structure], Identity | None]:
    """An empty segment or layer is kept, so that the others' numbers do not depend on it."""
    layers, segments = _read_layers(path)
    with naming(path):
        found = [{structure.label: structure for structure in _structures(layer)} for layer in layers]
        empty = Structure(0, "", layers[0].grid, np.empty(0, np.uint32))
        if segments:
            structures = [
                replace(found[layer].pop(label, empty), label=label, name=name) for name, layer, label in segments
            ]
            structures += [unlisted for layer in found for unlisted in layer.values()]
        else:
            structures = [structure for layer in found for structure in layer.values() or [empty]]
    distinct = len({structure.label for structure in structures} - {0}) == len(structures)
    return structures if distinct else _numbered(structures), identity_of(layers[0])


def _read_layers(path: Path) -> tuple[list[Image], list[Segment]]:
    """Without the first layer of a one-hot stack, which is the background."""
    layers, header = read_layers(path)
    with naming(path):
        segments = list(_slicer_segments(header, len(layers)))
    return layers[1:] if not segments and _is_one_hot(layers) else layers, segments


def _slicer_segments(header: Mapping[str, str], layers: int) -> Iterator[Segment]:
    """Before Slicer 4.11 a segment had a layer of its own, and the label 1."""
    for number in sorted({int(match[1]) for key in header if (match := re.match(r"Segment(\d+)_", key))}):
        key = f"Segment{number}"
        layer = header.get(f"{key}_Layer", str(min(number, layers - 1))).strip()
        label = header.get(f"{key}_LabelValue", "1").strip()
        if not (layer.isdecimal() and int(layer) < layers):
            raise InputError(f"{key}_Layer: expected a layer from 0 to {layers - 1}, got {layer!r:.20}")
        if not label.isdecimal():
            raise InputError(f"{key}_LabelValue: expected a whole number, got {label!r:.20}")
        yield header.get(f"{key}_Name", "").strip(), int(layer), int(label)


def _is_one_hot(layers: list[Image]) -> bool:
    """Whether each voxel is 1 in exactly one of several layers, and 0 in the others."""
    if len(layers) == 1:
        return False
    taken = np.zeros(layers[0].grid.shape_zyx, bool)
    for layer in layers:
        whole = _whole_numbers(layer.values_zyx)
        if whole is None or whole.max() > 1 or whole[taken].any():
            return False
        taken |= whole == 1
    return bool(taken.all())


def _numbered(structures: list[Structure]) -> list[Structure]:
    return [replace(structure, label=number) for number, structure in enumerate(structures, 1)]


def _structures(layer: Image) -> list[Structure]:
    values = layer.values_zyx
    if (whole := _whole_numbers(values)) is None or whole.min() < 0:
        odd = values.min() if whole is not None else values.flat[abs(values - np.rint(values)).argmax()]
        raise InputError(f"voxels: a label map holds whole numbers from 0 up, got {odd:g}")
    voxels = np.flatnonzero(whole).astype(np.uint32)
    found = whole.ravel()[voxels]
    labels, counts = np.unique(found, return_counts=True)
    _require_few(len(labels))
    groups = np.split(voxels[np.argsort(found, kind="stable")], counts.cumsum())[:-1]
    return [Structure(int(label), "", layer.grid, group) for label, group in zip(labels, groups, strict=True)]


def _whole_numbers(values: np.ndarray) -> np.ndarray | None:
    """The labels that these values stand for, if they do.

    Stored with a scale, a label misses its number by up to half a step, and by the same amount in every voxel.
    """
    if values.dtype.kind != "f":
        return values
    whole = np.rint(values)
    if not whole.any():  # small values are not a rounded 0 unless there is a label to scale them by
        return None if values.any() else whole
    if (miss := abs(values - whole).max()) <= ROUNDING:
        return whole
    within_a_step = miss <= min(whole.max() / SCALE_STEPS / 2, WORST_SCALED_MISS)
    return whole if within_a_step and len(np.unique(values)) == len(np.unique(whole)) else None


def _require_few(count: int) -> None:
    if count > MAX_STRUCTURES:
        raise InputError(f"voxels: {count:,} labels are more than the limit of {MAX_STRUCTURES:,} structures")
