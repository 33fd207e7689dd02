"""Reference cases in the data set's layout: NAME/NAME.json, image/ct.mha, dose/, and perhaps noise/."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from beam3r.errors import InputError
from beam3r.evaluation.map_metrics import require_axial
from beam3r.geometry.grid import Grid
from beam3r.io.files import naming
from beam3r.io.images import read_image
from beam3r.io.plans import read_plan
from beam3r.io.schema import load_json
from beam3r.plan.beams import PlannedBeam

CT = "image/ct.mha"
SHARE_KEY = "share_of_challenge_histories"
SAME_PLACE_MM = 0.01  # NIfTI stores its geometry in float32


@dataclass(frozen=True)
class Case:
    """A case whose files are all present. Its images are read only when it is scored."""

    folder: Path
    beams: list[PlannedBeam]
    has_noise: bool
    share_of_histories: float | None

    @property
    def name(self) -> str:
        return _name(self.folder)

    @property
    def plan_path(self) -> Path:
        return _plan_path(self.folder)

    @property
    def ct_path(self) -> Path:
        return self.folder / CT


def find_cases(root: Path, partial: bool = False) -> list[Case]:
    """`root` is a case or a folder of cases. With `partial`, beams without a reference map are left out."""
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    folders = [root] if _is_case(root) else sorted(folder for folder in root.iterdir() if _is_case(folder))
    if not folders:
        raise InputError(f"{root}: expected a case, with {_name(root)}.json, {CT} and dose/, or a folder of cases")
    if partial:  # a case that is still being drawn, or has no map yet, waits too
        folders = [folder for folder in folders if any(folder.glob("dose/[!.]*.mha"))] or folders
    return [_open_case(folder, partial) for folder in folders]


def map_path(folder: Path, planned: PlannedBeam) -> Path:
    return folder / f"{planned.name}.mha"


def require_maps(folder: Path, beams: Iterable[PlannedBeam], advice: str = "") -> None:
    missing = [path for planned in beams if not (path := map_path(folder, planned)).is_file()]
    if missing:
        others = f", and {len(missing) - 1} more of the plan's maps are missing" if missing[1:] else ""
        raise InputError(f"{missing[0]}: no such file{others}{advice}")


def read_on_grid(path: Path, grid: Grid) -> np.ndarray:
    """The voxels of an image that must lie on the CT's grid."""
    image = read_image(path)
    found = image.grid
    for field, actual, expected, tolerance in [
        ("size", found.shape_zyx[::-1], grid.shape_zyx[::-1], 0),
        ("spacing", found.spacing_xyz_mm, grid.spacing_xyz_mm, SAME_PLACE_MM / max(grid.shape_zyx)),
        ("origin", found.origin_xyz_mm, grid.origin_xyz_mm, SAME_PLACE_MM),
        ("direction", found.direction, grid.direction, 1e-5),
    ]:
        if not np.allclose(actual, expected, rtol=0, atol=tolerance):
            raise InputError(f"{path}: {field}: expected the CT's {expected}, got {actual}")
    return image.values_zyx


def _name(folder: Path) -> str:
    """The folder's name, also when it is given as `.` or through a link."""
    return folder.name if (folder / f"{folder.name}.json").is_file() else folder.resolve().name


def _plan_path(folder: Path) -> Path:
    return folder / f"{_name(folder)}.json"


def _is_case(folder: Path) -> bool:
    """Any one part marks a case, so that an incomplete one is refused and not passed over."""
    return folder.is_dir() and any(path.exists() for path in (_plan_path(folder), folder / CT, folder / "dose"))


def _open_case(folder: Path, partial: bool) -> Case:
    beams = read_plan(_plan_path(folder))
    if not (folder / CT).is_file():
        raise InputError(f"{folder / CT}: no such file")
    if partial:
        beams = [planned for planned in beams if map_path(folder / "dose", planned).is_file()]
        if not beams:
            raise InputError(f"{folder / 'dose'}: holds none of the plan's maps")
    require_maps(folder / "dose", beams, "; --partial scores the maps that exist")
    for planned in beams:
        with naming(_plan_path(folder), planned.name):
            require_axial(planned.beam)
    has_noise = (folder / "noise").is_dir()
    if has_noise:
        require_maps(folder / "noise", beams)
    return Case(folder, beams, has_noise, _share_of_histories(folder / "simulation.json"))


def _share_of_histories(path: Path) -> float | None:
    if not path.exists():
        return None
    with naming(path):
        record = load_json(path)
        share = record.get(SHARE_KEY) if isinstance(record, dict) else None
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share < math.inf:
            raise InputError(f"{SHARE_KEY}: expected a positive number, got {share!r}")
    return share
