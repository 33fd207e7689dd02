"""The dose engine: a model on a device, and the threads that run it."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property, partial
from pathlib import Path
from threading import Barrier
from typing import TypeVar

import numpy as np
import torch

from beam3r.devices import choose_device, describe_device, network_dtype
from beam3r.engine.patient import Box, Patient
from beam3r.engine.resampler import survey
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image, Patch
from beam3r.io.files import naming
from beam3r.kernels.transfer import download
from beam3r.machine import Linac, Machine
from beam3r.machine.catalogue import require_particle, title
from beam3r.nets.bundle import find_bundle, load_bundle
from beam3r.nets.bundle_file import fingerprint
from beam3r.nets.canvas import Canvas
from beam3r.nets.model import DoseModel
from beam3r.physics.view import Term
from beam3r.plan.beams import Beam, Beamlet, ControlPoint, Particle

Result = TypeVar("Result")
Surveyed = tuple[list[Term], np.ndarray | None]

MOST_WORKERS = 8  # each holds one map's working memory
GPU_BATCH = {"photon": 8, "proton": 14}  # typical maps that fill a canvas
AHEAD_VOXELS = 2**28  # bounds the finished maps that wait for the caller, even if each fills the image


class DoseEngine:
    """Computes the dose of one particle's beams."""

    def __init__(
        self, model: DoseModel, device: torch.device, batch: int | None = None, machine: Machine | None = None
    ) -> None:
        """`batch` maps go through a lean network at once: by default one on a CPU, and a canvas full on a GPU."""
        self.machine = machine or model.config.beam_model
        model.check_machine(self.machine)
        self.model, self.device = model.to(device).eval(), device
        lean, on_cpu = model.config.lattice.nodes is None, device.type == "cpu"
        if device.type == "cuda":
            model.network_dtype = network_dtype(model.config.preset, device)
        self._batch = (batch or (1 if on_cpu else GPU_BATCH[self.particle])) if lean else 1
        self.canvas = Canvas(model, device) if self._batch > 1 else None
        # Whole maps side by side beat threads within each operation, which are too small to share. The published
        # cuboid is the opposite case, and needs gigabytes a map.
        self._threads = torch.get_num_threads()
        self._workers = min(self._threads, MOST_WORKERS) if on_cpu and lean and self._batch == 1 else 1
        self._pool = ThreadPoolExecutor(self._workers, "beam3r-dose")
        together = Barrier(self._workers)
        list(self._pool.map(self._start_worker, [together] * self._workers))
        torch.set_num_threads(self._threads)  # a worker's setting is also the default for new threads; restore that

    @classmethod
    def load(
        cls, particle: Particle, weights: Path | None = None, device: str | None = None, machine: Machine | None = None
    ) -> "DoseEngine":
        """By default the shipped weights, with the machine that they bring, on a GPU if there is one."""
        path, chosen = find_bundle(weights, particle), choose_device(device)
        model = load_bundle(path, particle).model
        if machine:
            require_particle(machine, particle)
        with naming(f"machine {machine.name}" if machine else path):
            return cls(model, chosen, machine=machine)

    @property
    def particle(self) -> Particle:
        return self.model.config.particle

    @cached_property
    def made_with(self) -> dict[str, str]:
        """What every output says of itself."""
        return {
            "machine": f"{title(self.machine)}: {self.machine.summary}",
            "field": self.machine.field,
            "weights": f"{self.model.config.preset} {self.particle} {fingerprint(self.model)}",
            "device": describe_device(self.device),
        }

    def check(self, beam: Beam) -> None:
        """Refuse a beam that these weights cannot represent."""
        self.model.check(beam, self.machine)

    def prepare(self, ct: Image) -> Patient:
        with torch.inference_mode():
            return Patient(ct, self.model, self.device)

    def check_on(self, patient: Patient, beam: Beam) -> None:
        """Refuse a checked beam that lies wrongly in this patient, without computing it."""
        self.model.physics.check(patient.anatomy, beam, self.machine)

    def maps(
        self, patient: Patient, beams: Sequence[Beam], cutoffs_gy: Sequence[float] | None = None
    ) -> Generator[Patch, None, None]:
        """Each beam's dose, in order. A voxel keeps its value only if that is above the beam's cutoff."""
        cutoffs_gy = [0.0] * len(beams) if cutoffs_gy is None else cutoffs_gy
        with closing(
            self._computed(patient, beams, cutoffs_gy, lambda *map_: patient.stored(patient.cut_dose(*map_)))
        ) as arriving:
            for patch in arriving:
                yield patch()

    def summed(
        self,
        patient: Patient,
        beams: Sequence[Beam],
        weights: Sequence[float],
        progress: Callable[[], object] | None = None,
    ) -> Image:
        """The weighted sum of the beams' doses. The maps never leave the device."""

        def weighted(boxes: Iterator[Box | None]) -> Iterator[tuple[Box | None, float]]:
            for pair in zip(boxes, weights, strict=True):
                yield pair
                if progress:
                    progress()

        with closing(self._computed(patient, beams, [0.0] * len(beams), patient.resampled)) as boxes:
            return patient.summed(weighted(boxes))

    def warm_up(self) -> None:
        """Compile and check every kernel now, so that no job waits for that."""
        machine = self.machine
        beam: Beam
        if isinstance(machine, Linac):
            is_open = abs(np.arange(machine.leaf_pairs) - machine.leaf_pairs // 2) * machine.leaf_width_mm < 10
            tips_mm = [tuple(tip_mm * is_open) for tip_mm in (-10.0, 10.0)]
            beam = ControlPoint(30.0, (30.0, 30.0, 20.0), machine.sad_mm, *tips_mm)
        else:
            beam = Beamlet((-970.0, 0.0, 20.0), (30.0, 30.0, 20.0), machine.energy_mev[0])
        grid = Grid((20, 32, 32), (2.0, 2.0, 2.0))
        patient = self.prepare(Image(grid, np.zeros(grid.shape_zyx, np.int16)))
        list(self.maps(patient, [beam] * self._workers, [1e-7] * self._workers))
        if self.canvas and self.device.type == "cuda":
            self._pool.submit(torch.inference_mode()(self.canvas.capture)).result()

    def _start_worker(self, together: Barrier) -> None:
        torch.get_num_threads()  # makes this thread's own setting exist, so that the next call is not undone
        torch.set_num_threads(max(self._threads // self._workers, 1))
        torch.set_flush_denormal(True)
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        together.wait()

    def _computed(
        self,
        patient: Patient,
        beams: Sequence[Beam],
        cutoffs_gy: Sequence[float],
        finish: Callable[[list[Term], float, np.ndarray | None], Result],
    ) -> Generator[Result, None, None]:
        """The workers keep a few maps ahead of the caller. The first map of a batch to be computed does the batch."""
        for beam in beams:
            self.check(beam)

        @torch.inference_mode()
        def compute(batch: Callable[[], list[Surveyed]], place: int, cutoff_gy: float) -> Result:
            terms, surveyed = batch()[place]
            return finish(terms, cutoff_gy, surveyed)

        ahead = max(self._workers + 1, min(self._batch, AHEAD_VOXELS // math.prod(patient.grid.shape_zyx)))
        running: deque[Future[Result]] = deque()
        try:
            for index, (_, cutoff_gy) in enumerate(zip(beams, cutoffs_gy, strict=True)):
                if (place := index % self._batch) == 0:
                    batch = cache(partial(self._terms, patient, beams[index : index + self._batch]))
                running.append(self._pool.submit(compute, batch, place, cutoff_gy))
                if len(running) > ahead:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def _terms(self, patient: Patient, beams: Sequence[Beam]) -> list[Surveyed]:
        views = {
            i: view for i, view in enumerate(self.model.physics.views(patient.anatomy, beams, self.machine)) if view
        }
        if self.canvas and self.model.needs_network:
            terms = list(map(self.model.terms_from, views.values(), self.canvas.outputs(list(views.values()))))
        else:
            terms = [self.model.terms(view) for view in views.values()]
        found: list[Surveyed] = [([], None)] * len(beams)
        for i, own, surveyed in zip(views, terms, download([survey(own) for own in terms]), strict=True):
            if not np.isfinite(surveyed).all():
                raise InputError(f"the weights gave a dose that is not finite for {beams[i]}")
            found[i] = own, surveyed
        return found
