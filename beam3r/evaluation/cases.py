"""Reference cases: those whose plan, CT and maps are all present."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from beam3r.errors import InputError
from beam3r.io.cases import SHARE_KEY, CaseFolder, list_cases, map_path
from beam3r.io.files import naming, require_file
from beam3r.io.plans import read_plan
from beam3r.io.schema import load_json
from beam3r.plan.beams import Beamlet, PlannedBeam


@dataclass(frozen=True)
class Case(CaseFolder):
    """Its images are read only when it is scored."""

    beams: list[PlannedBeam]
    has_noise: bool
    share_of_histories: float | None


def find_cases(root: Path, partial: bool = False) -> list[Case]:
    """`root` is a case or a folder of cases. With `partial`, beams without a reference map are left out."""
    return [open_case(folder, partial) for folder in reference_folders(root, partial)]


def reference_folders(root: Path, partial: bool) -> list[CaseFolder]:
    folders = list_cases(root)
    if partial:  # a case that is still being drawn, or has no map yet, waits too
        return [folder for folder in folders if any(folder.dose_folder.glob("[!.]*.mha"))] or folders
    return folders


def open_case(case: CaseFolder, partial: bool) -> Case:
    beams = read_plan(case.plan_path)
    with naming(case.ct_path):
        require_file(case.ct_path)
    if partial:
        beams = [planned for planned in beams if map_path(case.dose_folder, planned).is_file()]
        if not beams:
            raise InputError(f"{case.dose_folder}: holds none of the plan's maps")
    require_maps(case.dose_folder, beams, "; --partial scores the maps that exist")
    plan_path = case.plan_path
    for planned in beams:
        if isinstance(planned.beam, Beamlet):
            with naming(plan_path, planned.name):
                planned.beam.require_direction()
    if has_noise := case.noise_folder.is_dir():
        require_maps(case.noise_folder, beams)
    return Case(case.folder, beams, has_noise, _share_of_histories(case.record_path))


def require_maps(folder: Path, beams: Iterable[PlannedBeam], advice: str = "") -> None:
    missing = [path for planned in beams if not (path := map_path(folder, planned)).is_file()]
    if missing:
        others = f", and {len(missing) - 1} more of the plan's maps are missing" if missing[1:] else ""
        raise InputError(f"{missing[0]}: no such file{others}{advice}")


def _share_of_histories(path: Path) -> float | None:
    if not path.exists():
        return None
    with naming(path):
        record = load_json(path)
        share = record.get(SHARE_KEY) if isinstance(record, dict) else None
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share < math.inf:
            raise InputError(f"{SHARE_KEY}: expected a positive number, got {share!r}")
    return share
