"""The time of each stage on one thread, beside the least that this machine's arithmetic or memory would allow."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from beam3r.benchmark.jobs import Workload
from beam3r.engine import DoseEngine, Patient
from beam3r.geometry.grid import Patch
from beam3r.io.doses import StackWriter
from beam3r.io.images import read_ct
from beam3r.io.runs import Runs
from beam3r.physics.view import Term

MATRIX_SIDE, COPY_FLOATS = 768, 2**24


@dataclass(frozen=True)
class Stage:
    """The floor is the stage's matrix arithmetic at the best rate, or one pass over its input and output."""

    name: str
    per: str
    ms: float
    floor_ms: float


def _timed[Result](device: torch.device, action: Callable[[], Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    result = action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - started


def _best_rates(device: torch.device) -> tuple[float, float]:
    """Floating-point operations and bytes a second."""
    matrix, source = torch.ones(MATRIX_SIDE, MATRIX_SIDE, device=device), torch.ones(COPY_FLOATS, device=device)
    actions = partial(torch.mm, matrix, matrix), partial(torch.empty_like(source).copy_, source)
    product_s, copy_s = (min(_timed(device, action)[1] for _ in range(5)) for action in actions)
    return 2 * MATRIX_SIDE**3 / product_s, 2 * source.nbytes / copy_s


@torch.inference_mode()
def time_stages(engine: DoseEngine, workload: Workload, scratch: Path) -> list[Stage]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _stages(engine, workload, scratch)
    finally:
        torch.set_num_threads(threads)


def _patch(patient: Patient, terms: list[Term], cutoff_gy: float) -> Patch:
    return patient.stored(patient.cut_dose(terms, cutoff_gy))()


def _stages(engine: DoseEngine, workload: Workload, scratch: Path) -> list[Stage]:
    (flops_per_s, bytes_per_s), timed, model = _best_rates(engine.device), partial(_timed, engine.device), engine.model
    totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(name: str, per: str, seconds: float, moved_bytes: int, flops: int = 0) -> None:
        share = 1000 / (len(workload.beams) if per == "map" else 1)
        totals[name, per][0] += share * seconds
        totals[name, per][1] += share * max(moved_bytes / bytes_per_s, flops / flops_per_s)

    ct, seconds = timed(partial(read_ct, workload.ct_path))
    add("read", "image", seconds, workload.ct_path.stat().st_size + ct.values_zyx.nbytes)
    patient, seconds = timed(partial(engine.prepare, ct))
    add("prepare", "image", seconds, ct.values_zyx.nbytes + 2 * patient.anatomy.field.coefficients_yxz.nbytes)
    with StackWriter(scratch / "stages.mha", ct.grid, len(workload.beams)) as writer:
        for beam, cutoff_gy in zip(workload.beams, workload.cutoffs_gy, strict=True):
            turned, in_plane = patient.facing(beam)
            view, seconds = timed(partial(model.physics, turned.anatomy, in_plane, engine.machine))
            volume, channels = (view.inputs[0].nbytes, len(view.inputs) + len(view.corrections)) if view else (0, 0)
            add("physics", "map", seconds, volume * (1 + channels))
            terms, seconds = timed(partial(model.terms, view))
            with FlopCounterMode(display=False) as counter:
                model.terms(view)
            add("network", "map", seconds, volume * (1 + channels), counter.get_total_flops())
            patch, seconds = timed(partial(_patch, turned, terms, cutoff_gy))
            add("resample", "map", seconds, volume + 2 * patch.values_zyx.nbytes)
            _, seconds = timed(lambda patch=patch: writer.append(Runs.of(patch, ct.grid)))  # type: ignore[misc]
            add("write", "map", seconds, patch.values_zyx.nbytes)
    return [Stage(*key, *times) for key, times in totals.items()]
