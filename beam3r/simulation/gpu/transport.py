"""Photons and electrons take turns: each kernel empties its queue, and fills the other's."""

from pathlib import Path

import numpy as np
import torch
import triton
from torch import Tensor

from beam3r.geometry.grid import Image
from beam3r.machine import Linac
from beam3r.physics.spectrum import GY_PER_MEV_PER_GRAM
from beam3r.physics.tissue import AIR_HU, MAX_HU, tissues
from beam3r.physics.view import EVERY_HU
from beam3r.plan.beams import Beam, ControlPoint
from beam3r.simulation.gpu import photons as woodcock
from beam3r.simulation.gpu.electrons import NUDGE, electron_kernel
from beam3r.simulation.gpu.sampling import FIELDS, LANES
from beam3r.simulation.gpu.tables import tables
from beam3r.simulation.sources import nominal_histories, photons

BATCH = 2**22  # primaries at a time
QUEUED_PER_PRIMARY = 8  # room for the particles of one round; a thick patient needs about 4
MOST_PROGRAMS = 4096
MEV_PER_MM_TESLA = 0.299792458
AIR_G_CM3 = 1.20479e-3
STRIDES = 0.8191725133961645, 0.6710436067037893, 0.5497004779019703  # Roberts' quasi-random sequence in a cube


class GpuTransport:
    """Calling it gives dose to medium in the challenge's units. The CT must be stored along the LPS axes."""

    def __init__(self, ct: Image, machine: Linac, prefix: Path, device: torch.device, lanes: int = LANES.value) -> None:
        """The interpreter, which runs on the CPU, is faster with more `lanes`."""
        self._machine, self._device, self._lanes, self._grid = machine, device, lanes, ct.grid
        self._tables = {name: torch.from_numpy(table).to(device) for name, table in tables(prefix).items()}
        hu = (
            torch.from_numpy(np.rint(ct.values_zyx).clip(AIR_HU, MAX_HU).astype(np.int32)).to(device).flatten() - AIR_HU
        )
        density = tissues().density_g_cm3(EVERY_HU)
        composition = torch.tensor(tissues().composition(density), dtype=torch.int32, device=device)
        by_hu = torch.tensor(density, dtype=torch.float32, device=device)
        self._density, self._composition, self._medium = by_hu[hu], composition[hu], self._tables["medium_by_hu"][hu]
        present = hu.unique()
        self._majorants = (self._tables["attenuation"][composition[present], :, 2] * by_hu[present, None]).amax(0)

    def __call__(self, beam: Beam, histories: int, rng: np.random.Generator) -> np.ndarray:
        assert isinstance(beam, ControlPoint)
        if (nominal := nominal_histories(beam, self._machine)) == 0:
            return np.zeros(self._grid.shape_zyx, np.float32)
        gy_per_mev_cm3 = GY_PER_MEV_PER_GRAM * 1000 / np.prod(self._grid.spacing_xyz_mm) * nominal / histories
        dose_gy = self._deposit_mev(beam, histories, rng) / self._density * float(gy_per_mev_cm3)
        return dose_gy.view(self._grid.shape_zyx).cpu().numpy()

    def _deposit_mev(self, point: ControlPoint, histories: int, rng: np.random.Generator) -> Tensor:
        capacity, table, device = QUEUED_PER_PRIMARY * min(histories + 100, BATCH), self._tables, self._device
        waiting, electrons, knocked = torch.empty(3, capacity, FIELDS.value, device=device)
        counts, deposit = torch.zeros(2, dtype=torch.int32, device=device), torch.zeros_like(self._density)
        geometry, bend = (
            (*self._grid.shape_zyx[::-1], *self._grid.spacing_xyz_mm),
            MEV_PER_MM_TESLA * self._machine.field_z_tesla,
        )
        offset, started, queued = rng.random(3), 0, 0

        def launch(kernel: triton.JITFunction, queue: Tensor, count: int, *arguments: object) -> None:
            programs = min(triton.cdiv(count, self._lanes), MOST_PROGRAMS)
            with torch.cuda.device_of(queue):
                kernel[(max(programs, 1),)](queue, count, *arguments, *geometry, lanes=self._lanes, num_warps=1)

        def shared() -> tuple[int, int, Tensor, Tensor]:
            """What both kernels take, with a fresh seed."""
            return capacity, int(rng.integers(2**62)), deposit, self._density

        def counted() -> list[int]:
            if max(found := counts.tolist()) > capacity:
                raise MemoryError("the particle queue of the GPU transport is full")
            return found

        while started < histories or counts[0] or queued:
            new = min(histories - started, BATCH, capacity - queued)
            waiting[queued : queued + new] = self._primaries(point, started, new, offset, rng)
            started += new
            launch(
                woodcock.photon_kernel,
                waiting,
                queued + new,
                electrons,
                counts,
                *shared(),
                self._composition,
                table["attenuation"],
                self._majorants,
            )
            count, _ = counted()
            counts.zero_()
            curves = (table[name] for name in ("constants", "by_energy", "collisions", "energy_at", "bremsstrahlung"))
            queues = knocked, counts, waiting, counts[1:]
            launch(electron_kernel, electrons, count, *queues, *shared(), self._medium, *curves, bend)
            _, queued = counted()
            electrons, knocked = knocked, electrons  # the next round's photons add theirs to these
        return deposit

    def _primaries(
        self, point: ControlPoint, first: int, count: int, offset: np.ndarray, rng: np.random.Generator
    ) -> Tensor:
        """Queue rows just inside the image. Those that miss it, or that the air takes, lie outside."""
        if count == 0:
            return self._density.new_empty(0, FIELDS.value)
        index = torch.arange(first, first + count, dtype=torch.float64, device=self._device)[:, None]
        rows = photons(point, self._machine, (index * index.new_tensor(STRIDES) + index.new_tensor(offset)).frac_())
        direction, spacing_mm = (
            rows[:, 3:6] / rows[:, 3:6].norm(dim=1, keepdim=True),
            rows.new_tensor(self._grid.spacing_xyz_mm),
        )
        place = (rows[:, :3] - rows.new_tensor(self._grid.origin_xyz_mm)) / spacing_mm + 0.5
        face = torch.where(direction > 0, 0.0, rows.new_tensor(self._grid.shape_zyx[::-1]))
        air_mm = ((face - place) * spacing_mm / direction).where(direction != 0, 0.0).amax(1).clamp_(min=0)
        place += air_mm[:, None] * direction / spacing_mm + NUDGE.value * direction.sign()
        if self._machine.upstream_air:
            bins = (rows[:, 6] / woodcock.LOWEST_MEV.value).log() * woodcock.BINS_PER_LOG.value
            per_mm = AIR_G_CM3 * self._tables["attenuation"][-1, bins.clamp(0, woodcock.BINS.value - 1).long(), 2]
            generator = torch.Generator(self._device).manual_seed(int(rng.integers(2**62)))
            free = torch.empty_like(air_mm).exponential_(generator=generator)
            place[free < per_mm * (air_mm + self._machine.air_before_source_mm)] = -1e6
        return torch.cat([place, direction, rows[:, 6:], torch.zeros_like(index)], dim=1).float()
