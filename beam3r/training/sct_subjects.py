"""The patients that a synthetic-CT generator learns from: registered MR and CT pairs, and CTs alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image, Vector, as_vector
from beam3r.geometry.regrid import Orientation
from beam3r.io.files import naming
from beam3r.io.images import FORMATS, read_ct, read_on_grid
from beam3r.mr.body import bounds, enclose, grown
from beam3r.mr.generator import BODY_HU, SKIN_HU, signal_and_body
from beam3r.mr.intensity import magnitude, require_mr
from beam3r.mr.working_grid import WorkingGrid
from beam3r.physics.tissue import AIR_HU
from beam3r.simulation.anatomy import outline
from beam3r.simulation.mr_contrast import find_parts

DATA_SET_REGIONS = {"TH": "thorax", "AB": "abdomen"}  # as in the names 1THB017 and 1ABB041
PUBLISHED_BODY_HU = -850
MARGIN_VOXELS = 4
SPONGY_HU = (150, 600)
LEAST_WEIGHT_MM2, MOST_SPONGY_MM2 = 200.0, 3000.0


@dataclass(frozen=True)
class Subject:
    patient: str
    ct_path: Path
    mr_path: Path | None  # without one, MR is simulated from the CT


@dataclass(frozen=True, eq=False)
class Volumes:
    """A subject on a working grid. The CT is -1024 beyond the skin."""

    grid: Grid
    hu_zyx: Tensor  # int16
    body_zyx: Tensor
    box: tuple[slice, ...]  # around the body
    signal_zyx: Tensor | None  # the MR in half precision, in units of bright tissue
    parts_zyx: Tensor | None  # what simulating an MR needs, if there is none

    @cached_property
    def slice_weights(self) -> np.ndarray:
        """How often to draw each slice of the box. A pair's go by their spongy bone, since a limb's shaft repeats."""
        hu = self.hu_zyx[self.box]
        if self.signal_zyx is None:
            return np.ones(len(hu))
        pixels = ((hu > SPONGY_HU[0]) & (hu < SPONGY_HU[1])).sum((1, 2)).numpy()
        return LEAST_WEIGHT_MM2 + np.minimum(pixels * np.prod(self.grid.spacing_xyz_mm[:2]), MOST_SPONGY_MM2)


def find_subjects(places: Sequence[Path], region: str | None) -> list[Subject]:
    """A place is a CT file, a pair's folder, or a folder of those. The data set's other region is left out."""
    subjects: dict[Path, Subject] = {}
    for place in places:
        if not place.exists():
            raise InputError(f"{place}: no such file or folder")
        found = [_subject(place)]
        if found == [None] and place.is_dir():
            found = [_subject(path) for path in sorted(place.iterdir()) if not path.name.startswith(".")]
        if not any(found):
            raise InputError(f"{place}: expected a folder with mr.mha and ct.mha, a CT file, or a folder of those")
        subjects |= {subject.ct_path.resolve(): subject for subject in found if subject}
    kept = [subject for subject in subjects.values() if region is None or _region(subject) in (None, region)]
    if not kept:
        raise InputError(f"{places[0]}: --region: none of the patients is of the {region}")
    return kept


def _region(subject: Subject) -> str | None:
    match = re.fullmatch(r"\d(TH|AB)[A-Z]\d+", subject.patient)
    return DATA_SET_REGIONS[match[1]] if match else None


def _subject(path: Path) -> Subject | None:
    if not path.is_dir():
        suffix = next((suffix for suffix in FORMATS if path.name.lower().endswith(suffix)), None)
        return Subject(path.name[: -len(suffix)], path, None) if suffix else None
    folder = path / "image" if (path / "image").is_dir() else path
    ct, mr = (next((p for end in FORMATS if (p := folder / (stem + end)).is_file()), None) for stem in ("ct", "mr"))
    if bool(ct) != bool(mr):
        raise InputError(f"{folder}: a pair needs mr.mha and ct.mha, and the {'MR' if ct else 'CT'} is missing")
    return Subject(path.resolve().name, ct, mr) if ct else None


def voxel_size_mm(subject: Subject) -> Vector:
    """Along the LPS axes."""
    return as_vector(np.round(Orientation(read_ct(subject.ct_path).grid).grid.spacing_xyz_mm, 2))


def hu_statistics(subjects: list[Subject], voxel_xyz_mm: Vector) -> tuple[float, float]:
    """The published normalisation: the patients' whole-volume means and deviations, air included, averaged."""
    each = [torch.std_mean(load_volumes(subject, voxel_xyz_mm).hu_zyx.float()) for subject in subjects]
    std, mean = torch.tensor(each).mean(0).tolist()
    return mean, std


def load_volumes(subject: Subject, voxel_xyz_mm: Vector) -> Volumes:
    ct = read_ct(subject.ct_path)
    working = WorkingGrid(ct.grid, voxel_xyz_mm, torch.device("cpu"))
    hu = working.from_upright(working.upright(ct.values_zyx).clamp(AIR_HU, BODY_HU[1]) - AIR_HU) + AIR_HU
    spacing_mm, signal, parts = working.grid.spacing_xyz_mm, None, None
    if subject.mr_path:
        mr = Image(ct.grid, read_on_grid(subject.mr_path, ct.grid))
        with naming(subject.mr_path):
            require_mr(mr)
            signal = working.from_upright(working.upright(magnitude(mr.values_zyx)))
            signal, seen, _ = signal_and_body(signal, working.grid)
        # The CT's couch, and whatever lies beyond the MR's field of view, are air to the generator.
        solid = (seen & (signal > 0) & (hu > PUBLISHED_BODY_HU)).numpy()
        if not solid.any():
            raise InputError(f"{subject.ct_path}: voxels: no tissue where the MR has any; register the pair first")
        signal = signal.half()
    else:
        with naming(subject.ct_path):
            solid = outline(hu.numpy())
    body = torch.from_numpy(enclose(solid, float(np.prod(spacing_mm))))
    kept = body
    if signal is None:
        # The skin keeps its partial volume, or deforming would thin it.
        kept = body | (grown(body, 1) & (hu <= SKIN_HU))
        parts = torch.zeros(body.shape, dtype=torch.uint8)
        box = bounds(body, 1)
        parts[box] = torch.from_numpy(find_parts(hu[box].numpy(), body[box].numpy(), spacing_mm))
    whole_hu = hu.masked_fill_(~kept, AIR_HU).round_().short()
    return Volumes(working.grid, whole_hu, body, bounds(body, MARGIN_VOXELS), signal, parts)
