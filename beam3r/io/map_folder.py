"""A folder with a file for each map of a plan. Each header says which sum the map belongs to, so that a later run can
tell the maps that it makes stale from other plans' maps and from the user's files.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from beam3r.errors import InputError
from beam3r.io import metaimage
from beam3r.io.cases import map_path
from beam3r.io.files import Staging
from beam3r.plan.beams import PlannedBeam

MARK_FIELD = "BEAM3R_Map"


class MapFile(NamedTuple):
    path: Path
    notes: Mapping[str, str]


def reserve_maps(staging: Staging, folder: Path, plan: Iterable[PlannedBeam], sum_path: Path) -> list[MapFile]:
    """An earlier run's other maps go if this one replaces its sum or any of its maps."""
    paths, own = [map_path(folder, planned) for planned in plan], _digest(sum_path)
    reserved = [MapFile(staging.add(path), {MARK_FIELD: f"{own} {_digest(path)}"}) for path in paths]
    earlier = {path: mark for path in folder.glob("*.mha") if (mark := _sum_of(path))}
    replaced = {own, *map(earlier.get, paths)}
    for path, mark in earlier.items():
        if mark in replaced and not path.is_symlink():
            staging.remove(path)
    return reserved


def _sum_of(path: Path) -> str | None:
    """None unless we wrote this file under this name."""
    with suppress(InputError, OSError):
        fields = metaimage.read_header(path)[0] if path.is_file() else {}
        mark, _, name = fields.get(MARK_FIELD, "").partition(" ")
        # ITK carries the mark over into an edited map, but does not pad the size as we do.
        if name == _digest(path) and fields.get("CompressedDataSize", "").startswith("0"):
            return mark
    return None


def _digest(path: Path) -> str:
    """Of the name alone, since folders get moved. The name itself may be a patient's."""
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]
