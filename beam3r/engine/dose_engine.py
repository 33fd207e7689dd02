"""The dose engine: a model on a device, and the threads that run it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import torch

from beam3r.engine.patient import Patient
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image, Patch
from beam3r.nets.bundle import find_bundle, load_bundle
from beam3r.nets.model import DoseModel
from beam3r.plan.beam_model import PhotonBeamModel
from beam3r.plan.beams import Beam, Beamlet, ControlPoint, Particle

MOST_WORKERS = 8  # each holds one map's working memory


def choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in known:
        raise InputError(f"device: this machine has {', '.join(known)}; got {name}")
    return torch.device(name or ("cuda" if gpus else "cpu"))


class DoseEngine:
    """Computes the dose of one particle's beams."""

    def __init__(self, model: DoseModel, device: torch.device) -> None:
        self.model, self.device = model.to(device).eval(), device
        # Whole maps side by side beat threads within each operation, which are too small to share. The published
        # cuboid is the opposite case, and needs gigabytes a map.
        self._threads = torch.get_num_threads()
        side_by_side = device.type == "cpu" and model.config.lattice.nodes is None
        self._workers = min(self._threads, MOST_WORKERS) if side_by_side else 1
        self._pool = ThreadPoolExecutor(self._workers, "beam3r-dose")
        together = Barrier(self._workers)
        list(self._pool.map(self._start_worker, [together] * self._workers))
        torch.set_num_threads(self._threads)  # a worker's setting is also the default for new threads; restore that

    @classmethod
    def load(cls, particle: Particle, weights: Path | None = None, device: str | None = None) -> "DoseEngine":
        """`weights` is a folder of bundles; by default the shipped ones. `device` is by default a GPU, if present."""
        return cls(load_bundle(find_bundle(weights, particle), particle).model, choose_device(device))

    @property
    def particle(self) -> Particle:
        return self.model.config.particle

    def check(self, beam: Beam) -> None:
        """Refuse a beam that these weights cannot represent."""
        self.model.check(beam)

    def prepare(self, ct: Image) -> Patient:
        with torch.inference_mode():
            return Patient(ct, self.model, self.device)

    def maps(
        self, patient: Patient, beams: Sequence[Beam], cutoffs_gy: Sequence[float] | None = None
    ) -> Iterator[Patch]:
        """Each beam's dose, in order. A voxel keeps its value only if that is above the beam's cutoff."""
        for beam in beams:
            self.check(beam)
        running: deque[Future[Patch]] = deque()
        try:
            for beam, cutoff_gy in zip(beams, [0.0] * len(beams) if cutoffs_gy is None else cutoffs_gy, strict=True):
                running.append(self._pool.submit(self._map, patient, beam, cutoff_gy))
                if len(running) > self._workers + 1:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def summed(
        self,
        patient: Patient,
        beams: Sequence[Beam],
        weights: Sequence[float],
        progress: Callable[[], object] | None = None,
    ) -> Image:
        """The weighted sum of the beams' doses."""
        total = np.zeros(patient.grid.shape_zyx, np.float32)
        for patch, weight in zip(self.maps(patient, beams), weights, strict=True):
            torch.from_numpy(total[patch.box]).add_(torch.from_numpy(patch.values_zyx), alpha=weight)
            if progress:
                progress()
        return Image(patient.grid, total)

    def warm_up(self) -> None:
        """Compile and check every kernel now, so that no job waits for that."""
        machine = self.model.config.beam_model
        beam: Beam
        if isinstance(machine, PhotonBeamModel):
            tips_mm = [tuple(np.pad([tip_mm] * 4, machine.leaf_pairs // 2 - 2).tolist()) for tip_mm in (-10.0, 10.0)]
            beam = ControlPoint(30.0, (30.0, 30.0, 20.0), machine.sad_mm, *tips_mm)
        else:
            beam = Beamlet((-970.0, 0.0, 20.0), (30.0, 30.0, 20.0), machine.energy_mev[0])
        grid = Grid((20, 32, 32), (2.0, 2.0, 2.0))
        patient = self.prepare(Image(grid, np.zeros(grid.shape_zyx, np.int16)))
        list(self.maps(patient, [beam] * self._workers, [1e-7] * self._workers))

    def _start_worker(self, together: Barrier) -> None:
        torch.get_num_threads()  # makes this thread's own setting exist, so that the next call is not undone
        torch.set_num_threads(max(self._threads // self._workers, 1))
        torch.set_flush_denormal(True)
        together.wait()

    def _map(self, patient: Patient, beam: Beam, cutoff_gy: float) -> Patch:
        with torch.inference_mode():
            terms = self.model(patient.anatomy, beam)
            if not all(term.coefficients.sum().isfinite() for term in terms):
                raise InputError(f"the weights gave a dose that is not finite for {beam}")
            return patient.patch(terms, cutoff_gy)
