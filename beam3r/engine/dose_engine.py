"""The dose engine: a model on a device, and the threads that run it."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property, partial
from itertools import groupby, islice
from pathlib import Path
from threading import Barrier
from typing import Any, TypeVar

import numpy as np
import torch

from beam3r.devices import choose_device, describe_device, network_dtype
from beam3r.engine.patient import Box, Patient
from beam3r.engine.resampler import survey
from beam3r.engine.turns import Turn
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image, Patch
from beam3r.io.files import naming
from beam3r.kernels.transfer import download
from beam3r.machine import Linac, Machine
from beam3r.machine.catalogue import require_particle, title
from beam3r.nets.bundle import choose_bundle, find_bundle, load_bundle
from beam3r.nets.bundle_file import fingerprint
from beam3r.nets.canvas import Canvas
from beam3r.nets.model import DoseModel
from beam3r.physics.view import Term
from beam3r.plan.beams import Beam, Beamlet, ControlPoint, Particle, positioned

Result = TypeVar("Result")
Task = TypeVar("Task")
Surveyed = tuple[list[Term], np.ndarray | None]
Turned = tuple[Turn, Beam]
Batch = Callable[[Patient], list[Surveyed]]

MOST_WORKERS = 8  # each holds one map's working memory
GPU_BATCH = {"photon": 8, "proton": 14}  # typical maps that fill a canvas
AHEAD_VOXELS = 2**28  # bounds the finished maps that wait for the caller, even if each fills the image


def _by_turn(beams: Sequence[Turned]) -> dict[Turn, list[int]]:
    members = defaultdict(list)
    for index, (turn, _) in enumerate(beams):
        members[turn].append(index)
    return members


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
        chosen = choose_device(device)
        if machine is None:
            bundle = load_bundle(path := find_bundle(weights, particle), particle)
        else:
            require_particle(machine, particle)
            path, bundle = choose_bundle(weights, [machine])
        with naming(path.name, f"machine {machine.name}") if machine else naming(path):
            return cls(bundle.model.requires_grad_(False), chosen, machine=machine)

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
        with torch.inference_mode(False):  # gradients may pass through it later
            return Patient(ct, self.model, self.device)

    def check_on(self, patient: Patient, located: Mapping[str, Beam]) -> None:
        """Refuse, by its place in the plan, a checked beam that lies wrongly in this patient. Nothing is computed."""
        for location, beam in located.items():
            with naming(location):
                positioned(beam, patient.position)
        turned, locations = patient.into_plane(list(located.values())), list(located)
        for turn, members in _by_turn(turned).items():
            anatomy = patient.turned(turn).anatomy
            for index in members:
                with naming(locations[index]):
                    self.model.physics.check(anatomy, turned[index][1], self.machine)

    def maps(
        self, patient: Patient, beams: Sequence[Beam], cutoffs_gy: Sequence[float] | None = None
    ) -> Generator[Patch, None, None]:
        """Each beam's dose, in order. A voxel keeps its value only if that is above the beam's cutoff."""
        cutoffs_gy = [0.0] * len(beams) if cutoffs_gy is None else cutoffs_gy

        def stored(turned: Patient, *map_: Any) -> Callable[[], Patch]:
            return turned.stored(turned.cut_dose(*map_))

        with closing(self._computed(patient, self._into_plane(patient, beams), cutoffs_gy, stored)) as arriving:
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
        turned = self._into_plane(patient, beams)
        weighted = list(zip(turned, weights, strict=True))
        weighted = [weighted[index] for members in _by_turn(turned).values() for index in members]

        def counted(summands: Iterator[tuple[Patient, Box | None]]) -> Iterator[tuple[Patient, Box | None, float]]:
            for summand, (_, weight) in zip(summands, weighted, strict=True):
                yield *summand, weight
                if progress:
                    progress()

        in_order = [beam for beam, _ in weighted]
        with closing(self._computed(patient, in_order, [0.0] * len(beams), Patient.summand)) as summands:
            return patient.summed(counted(summands))

    def in_parallel(
        self, work: Callable[[Task], Result], tasks: Iterable[Task], ahead: int = 0
    ) -> Generator[Result, None, None]:
        """The results in order. The workers keep a few ahead of the caller."""
        running: deque[Future[Result]] = deque()
        try:
            for task in tasks:
                running.append(self._pool.submit(work, task))
                if len(running) > max(ahead, self._workers + 1):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def warm_up(self) -> None:
        """Compile and check every kernel now, so that no job waits for that."""
        machine = self.machine
        beam: Beam
        if isinstance(machine, Linac):
            is_open = abs(np.arange(machine.leaf_pairs) - machine.leaf_pairs // 2) * machine.leaf_width_mm < 10
            left_mm, right_mm = (tuple(tip_mm * is_open) for tip_mm in (-10.0, 10.0))
            beam = ControlPoint(30.0, (30.0, 30.0, 20.0), machine.sad_mm, left_mm, right_mm)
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

    def _into_plane(self, patient: Patient, beams: Sequence[Beam]) -> list[Turned]:
        for beam in beams:
            self.check(beam)
        return patient.into_plane(beams)

    def _computed(
        self,
        patient: Patient,
        beams: Sequence[Turned],
        cutoffs_gy: Sequence[float],
        finish: Callable[[Patient, list[Term], float, np.ndarray | None], Result],
    ) -> Generator[Result, None, None]:
        @torch.inference_mode()
        def compute(task: tuple[tuple[Future[Patient], Batch, int], float]) -> Result:
            (turned, batch, place), cutoff_gy = task
            terms, surveyed = batch(turned.result())[place]
            return finish(turned.result(), terms, cutoff_gy, surveyed)

        ahead = min(self._batch, AHEAD_VOXELS // math.prod(patient.grid.shape_zyx))
        return self.in_parallel(compute, zip(self._places(patient, beams), cutoffs_gy, strict=True), ahead)

    def _places(self, patient: Patient, beams: Sequence[Turned]) -> Iterator[tuple[Future[Patient], Batch, int]]:
        """Each map's patient, batch and place in that. The first map of a batch to be computed does the batch."""
        for turn, run in groupby(beams, key=lambda entry: entry[0]):
            turned = self._pool.submit(patient.turned, turn)  # it is queued before the maps that wait for it
            while members := [beam for _, beam in islice(run, self._batch)]:
                batch = cache(partial(self._terms, beams=members))
                yield from ((turned, batch, place) for place in range(len(members)))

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
