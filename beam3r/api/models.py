"""Networks are loaded once for each process, and again only when their files change."""

import hashlib
import os
import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from beam3r.machine import Machine
from beam3r.plan.beams import Particle
from beam3r.weights import bundle_files

if TYPE_CHECKING:
    from beam3r.engine import DoseEngine
    from beam3r.mr import CtGenerator

Stamp = tuple[tuple[Path, int, int], ...]
MODELS_KEPT = 4

_loading = threading.Lock()  # an engine sets PyTorch's thread count as it starts


def dose_engine(particle: Particle, weights: Path | None, device: str | None, machine: Machine | None) -> "DoseEngine":
    with _loading:
        return _engine(particle, weights, device, machine, _stamp(weights))


def ct_generator(weights: Path | None, device: str | None, region: str | None) -> "CtGenerator":
    with _loading:
        return _generator(weights, device, region, _stamp(weights))


def weights_digest(weights: Path | None) -> str:
    """Changes whenever a bundle that might be used does, and is the same on every machine."""
    return _digest(_stamp(weights))


def _stamp(weights: Path | None) -> Stamp:
    paths = [path.resolve() for path in bundle_files(weights) if path.is_file()]
    return tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)


@lru_cache(MODELS_KEPT)
def _engine(
    particle: Particle, weights: Path | None, device: str | None, machine: Machine | None, stamp: Stamp
) -> "DoseEngine":
    from beam3r.engine import DoseEngine

    return DoseEngine.load(particle, weights, device, machine)


@lru_cache(MODELS_KEPT)
def _generator(weights: Path | None, device: str | None, region: str | None, stamp: Stamp) -> "CtGenerator":
    from beam3r.mr import CtGenerator

    return CtGenerator.load(weights, device, region)


@lru_cache(MODELS_KEPT)
def _digest(stamp: Stamp) -> str:
    digest = hashlib.sha256()
    for path, _, _ in stamp:
        digest.update(os.fsencode(path.name) + path.read_bytes())
    return digest.hexdigest()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_engine.cache_clear)  # an engine's threads do not survive a fork
