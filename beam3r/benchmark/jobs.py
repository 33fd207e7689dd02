"""Workloads to time: from a job folder, or made on a CT at the challenge's reference size."""

import json
import shutil
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from scipy import ndimage

from beam3r.challenge import sockets
from beam3r.challenge.metadata import read_job
from beam3r.errors import InputError
from beam3r.geometry.frames import beam_axes
from beam3r.geometry.grid import Grid, Image, as_vector
from beam3r.io.images import read_ct, write_image
from beam3r.io.plans import beam_entry, read_plan
from beam3r.machine import Machine, Nozzle
from beam3r.nets.config import VOXEL_XYZ_MM
from beam3r.physics.tissue import AIR_HU
from beam3r.plan.beams import Beam, Beamlet, ControlPoint, Particle
from beam3r.simulation.anatomy import outline
from beam3r.simulation.plans import SOURCE_DISTANCE_MM, draw_beams

REFERENCE_MAPS = {"photon": 181, "proton": 500}
REFERENCE_SHAPE_ZYX = {"photon": (150, 250, 250), "proton": (110, 450, 450)}
TYPICAL_CUTOFF_GY = {"photon": 3e-7, "proton": 1e-6}
FIELDS_DEG, RAYS_ACROSS, RAY_SPACING_MM, ENERGIES_PER_RAY = (40, 90, 150), 9, 6.0, 2


@dataclass(frozen=True)
class Workload:
    ct_path: Path
    beams: list[Beam]
    cutoffs_gy: list[float]

    @property
    def particle(self) -> Particle:
        return self.beams[0].particle

    def resized(self, maps: int) -> "Workload":
        """Fewer maps are spread over the whole plan; more repeat it."""
        chosen = np.sort(np.resize(np.random.default_rng(0).permutation(len(self.beams)), maps))
        return Workload(self.ct_path, [self.beams[i] for i in chosen], [self.cutoffs_gy[i] for i in chosen])


def from_job(folder: Path) -> Workload:
    """The job's image that has most maps."""
    image = max(read_job(folder).images, key=lambda image: len(image.maps))
    return Workload(image.path, [each.beam for each in image.maps], [each.cutoff_gy for each in image.maps])


def from_ct(ct_path: Path, machine: Machine, plan: Path | None, scratch: Path) -> Workload:
    """The masked CT on the full-size grid, with beams at the middle of the body. `plan` lends its apertures."""
    particle = machine.particle
    source, shape, spacing_mm = read_ct(ct_path), REFERENCE_SHAPE_ZYX[particle], VOXEL_XYZ_MM[particle]
    centre_mm = source.grid.to_mm(ndimage.center_of_mass(outline(source.values_zyx))[::-1])
    grid = Grid(shape, spacing_mm, as_vector(centre_mm - (np.array(shape[::-1]) - 1) / 2 * spacing_mm))
    probes = source.grid.to_index(grid.to_mm(np.r_[np.zeros((1, 3)), np.eye(3)[::-1]]))[:, ::-1]
    hu = ndimage.affine_transform(source.values_zyx, (probes[1:] - probes[0]).T, probes[0], shape, order=1, cval=AIR_HU)
    ct = Image(grid, np.where(outline(hu), hu, AIR_HU).astype(np.int16))
    write_image(scratch / "ct.mha", ct)

    rng, count = np.random.default_rng(0), REFERENCE_MAPS[particle]
    beams: list[Beam]
    if isinstance(machine, Nozzle):
        beams = list(islice(_spots(machine, centre_mm, count, rng), count))
    else:
        lent = [planned.beam for planned in read_plan(plan)] if plan else draw_beams(ct, machine, count, "mixed", rng)
        beams = [replace(beam, isocenter_mm=as_vector(centre_mm)) for beam in lent if isinstance(beam, ControlPoint)]
        if not beams:
            raise InputError(f"{plan}: --plan: expected a photon plan")
    return Workload(scratch / "ct.mha", beams, [TYPICAL_CUTOFF_GY[particle]] * len(beams)).resized(count)


def _spots(machine: Nozzle, centre_mm: np.ndarray, count: int, rng: np.random.Generator) -> list[Beam]:
    """Three fields of parallel rays, with energies from the whole table."""
    rays, spots = -(-count // (ENERGIES_PER_RAY * len(FIELDS_DEG))), []
    for direction, travel, _ in map(beam_axes, FIELDS_DEG):
        for ray in range(rays):
            row, column = np.subtract(divmod(ray, RAYS_ACROSS), [rays // RAYS_ACROSS / 2, RAYS_ACROSS // 2])
            target_mm = centre_mm + RAY_SPACING_MM * (column * travel + [0, 0, row])
            ends = as_vector(target_mm - SOURCE_DISTANCE_MM * direction), as_vector(target_mm)
            spots += [(*ends, float(e)) for e in rng.choice(machine.energy_mev, ENERGIES_PER_RAY)]
    return [Beamlet(*spot) for spot in spots]


def write_job(folder: Path, workload: Workload, images: int) -> None:
    """Replace the folder's content by a job that deals the maps over copies of the image, one stack for each."""
    shutil.rmtree(folder, ignore_errors=True)
    entries: list[dict] = [{"image_file_idx": index, "beams": []} for index in range(images)]
    for beam, cutoff_gy, image in zip(workload.beams, workload.cutoffs_gy, cycle(entries), strict=False):
        place = {"output_file_idx": image["image_file_idx"], "idx_in_output": len(image["beams"])}
        image["beams"].append(beam_entry(beam, output_info=place | {"minimum_cutoff": cutoff_gy}))
    for index in range(images):
        sockets.image_folder(folder, index).mkdir(parents=True)
        shutil.copy(workload.ct_path, sockets.image_folder(folder, index))
    sockets.metadata_path(folder, workload.particle).write_text(json.dumps(entries, default=float), "utf-8")
