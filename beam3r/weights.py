"""The one rule that finds bundles: a folder's own where it has that kind, and otherwise the shipped ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

from beam3r.errors import InputError
from beam3r.paths import SHIPPED_WEIGHTS

Kind = Literal["photon", "proton", "sct"]

PLATFORM_WEIGHTS = Path("/opt/ml/model")
PATTERNS: dict[Kind, tuple[str, ...]] = {
    "photon": ("photon.safetensors", "photon-[0-9]*t.safetensors"),  # the default, then those for other fields
    "proton": ("proton.safetensors",),
    "sct": ("sct*.safetensors",),
}


def bundles_in(folder: Path, kinds: Iterable[Kind] = get_args(Kind)) -> list[Path]:
    """A broken link counts, so that it is reported and not passed over."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for kind in kinds for pattern in PATTERNS[kind] for path in entries if path.match(pattern)]


def bundle_files(folder: Path | None) -> list[Path]:
    """Those that a command may read, given this folder of weights."""
    return [path for place in filter(None, (folder, SHIPPED_WEIGHTS)) for path in bundles_in(place)]


def find_bundles(folder: Path | None, kind: Kind) -> list[Path]:
    require_used(folder, get_args(Kind))
    if found := (folder and bundles_in(folder, [kind])) or bundles_in(SHIPPED_WEIGHTS, [kind]):
        return found
    raise InputError(f"{SHIPPED_WEIGHTS}: the shipped {PATTERNS[kind][0]} is missing")


def require_used(folder: Path | None, kinds: Iterable[Kind]) -> None:
    """A folder that gives a job none of the kinds that it needs would be ignored, so it is refused."""
    if folder is None:
        return
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder of weights")
    if not bundles_in(folder, kinds := list(kinds)):
        raise InputError(f"{folder}: holds no {' or '.join(PATTERNS[kind][0] for kind in kinds)}")


def platform_upload() -> Path | None:
    """The model that Grand Challenge unpacks for a container. Only the platform's own commands ask for it."""
    return PLATFORM_WEIGHTS if bundles_in(PLATFORM_WEIGHTS) else None
