"""Dose on one patient. PyTorch is imported last, so that bad files are refused without waiting for it."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import sparse

from beam3r.api import models
from beam3r.api.images import ImageSource, as_scan, reserve_dose
from beam3r.api.plans import Plan, PlanSource
from beam3r.errors import InputError
from beam3r.geometry.grid import Image, Patch, as_index
from beam3r.io import made_with
from beam3r.io.files import Staging, naming
from beam3r.io.identity import identity_of, require_one_patient
from beam3r.io.image_files import image_files
from beam3r.io.images import check_hounsfield, to_sitk
from beam3r.io.influence import Columns, write_influence
from beam3r.io.label_maps import label_map_files, mask_layers, mask_on_grid
from beam3r.io.machines import MachineSource, load_machine, machine_file
from beam3r.io.map_folder import MapFile, reserve_maps
from beam3r.plan.beams import Particle
from beam3r.progress import Progress, silent
from beam3r.weights import bundle_files, require_used

if TYPE_CHECKING:
    from beam3r.api.layer import DoseLayer
    from beam3r.engine import DoseEngine, Patient

Modality = Literal["ct", "mr"]


@dataclass(frozen=True)
class Written:
    """What `DoseCalculator.write` computed."""

    particle: Particle
    maps: int
    maximum_gy: float
    seconds: float
    made_with: Mapping[str, str]

    def __str__(self) -> str:
        maps = f"{self.maps} {self.particle} map{'s' * (self.maps > 1)}"
        text = f"{maps} in {self.seconds:.2f} s, maximum {self.maximum_gy:.4g} Gy"
        if self.maximum_gy == 0:
            text += ". The dose is zero everywhere. Check the weights, and that the beams meet the image in LPS mm."
        return f"{text}\n  {made_with.for_log(self.made_with)}"


class DoseCalculator:
    """The dose of any number of plans on one image, in Gy on that image's grid.

    `image` is a CT in HU or, with `modality="mr"`, an MR image, for which `region` picks a regional model. `weights`
    is a folder of network bundles and `device` is cpu, cuda or cuda:N; by default the shipped ones, on a GPU if any.
    `machine` is a shipped machine's name or a machine file; by default the one that the weights bring.
    A plan is a plan file, the list that `load_plan` gives, or a list of control points or of beamlets.
    """

    def __init__(
        self,
        image: ImageSource | Image,
        *,
        modality: Modality = "ct",
        region: str | None = None,
        machine: MachineSource | None = None,
        weights: Path | str | None = None,
        device: str | None = None,
    ) -> None:
        if modality not in ("ct", "mr"):
            raise InputError(f"modality: expected ct or mr, got {modality!r}")
        if region is not None and modality != "mr":
            raise InputError("region: applies only when the modality is mr")
        self._source = Path(image) if isinstance(image, Path | str) else "image"
        self._path = self._source.absolute() if isinstance(self._source, Path) else None
        self._modality, self._region, self._device = modality, region, device
        self._weights = None if weights is None else Path(weights)
        self._machine = None if machine is None else load_machine(machine)
        self._machine_file = machine_file(machine)
        self._scan = as_scan(image, "image")
        self._grid = self._scan.image.grid
        self._prepared: dict[Particle, tuple[DoseEngine, Patient]] = {}
        with naming(self._source):
            self._scan.require(modality.upper())
            if modality == "ct":
                check_hounsfield(self._scan.image.values_zyx)
            else:
                from beam3r.mr import require_mr

                require_mr(self._scan.image)

    def ct(self) -> sitk.Image:
        """The HU that dose is computed on: the image itself, or the synthetic CT of an MR image."""
        return to_sitk(self._ct)

    def dose(self, plan: PlanSource, beam_weights: ArrayLike | None = None) -> sitk.Image:
        """The weighted sum of the plan's maps. `beam_weights`, one for each map, replace the plan's own."""
        checked = Plan.of(plan)
        weights = checked.weights(beam_weights)
        engine, patient = self._prepare(checked)
        with naming(checked.source):
            total = engine.summed(patient, checked.beams, weights)
        return to_sitk(replace(total, made_with=self._made_with(engine, checked)))

    def maps(self, plan: PlanSource, *, cropped: bool = False) -> Iterator[sitk.Image]:
        """The unweighted dose of each control point or beamlet, in order, computed as it is asked for.

        A `cropped` map is only the box that holds its dose, with the origin of that box.
        """
        patches = self._patches(checked := Plan.of(plan))
        stated = self._made_with(self._prepared[checked.beams[0].particle][0], checked)
        return (to_sitk(replace(self._as_image(patch, cropped), made_with=stated)) for patch in patches)

    def influence(
        self,
        plan: PlanSource,
        *,
        cutoff_percent: float = 0.0,
        mask: ImageSource | None = None,
        progress: Progress = silent,
    ) -> sparse.csc_array:
        """The unweighted maps as columns, so that `matrix @ beam_weights` is the dose as a flat z, y, x array.

        Entries up to `cutoff_percent` of their map's maximum are left out, as are the voxels where `mask` is 0.
        """
        checked = Plan.of(plan)
        columns = self._columns(checked, cutoff_percent, mask)
        with closing(self._patches(checked)) as patches, progress(len(checked.located)) as advance:
            for patch in patches:
                columns.add(patch)
                advance()
        return columns.matrix()

    def write(
        self,
        plan: PlanSource,
        output: Path | str,
        *,
        per_map: Path | str | None = None,
        influence: Path | str | None = None,
        cutoff_percent: float = 0.0,
        mask: ImageSource | None = None,
        progress: Progress = silent,
    ) -> Written:
        """Write the summed dose and, in the same pass, a folder of maps and the influence matrix: all or none."""
        checked = Plan.of(plan)
        weights = checked.weights()
        if influence is None and (cutoff_percent or mask is not None):
            raise InputError("influence: a cutoff or a mask applies only to the influence matrix; name a file for it")
        if influence is not None and Path(influence).suffix != ".npz":
            raise InputError(f"{influence}: the name of an influence matrix must end in .npz")
        columns = None if influence is None else self._columns(checked, cutoff_percent, mask)
        with Staging(self._input_files(checked, mask)) as staging:
            write_sum = reserve_dose(staging, Path(output), self._scan.series)
            matrix_path = None if influence is None else staging.add(Path(influence))
            planned = checked.located.values()
            files = [] if per_map is None else reserve_maps(staging, Path(per_map), planned, Path(output))
            engine = self._engine(checked)
            started = time.perf_counter()
            notes = made_with.as_fields(stated := self._made_with(engine, checked))
            files = [MapFile(file.path, {**notes, **file.notes}) for file in files]
            total = self._sum(checked, weights, files, columns, progress)
            write_sum(replace(total, made_with=stated))
            if matrix_path and columns:
                write_influence(matrix_path, columns.matrix(), made_with.as_text(stated))
        seconds = time.perf_counter() - started
        return Written(checked.beams[0].particle, len(weights), float(total.values_zyx.max()), seconds, stated)

    def layer(self, plan: PlanSource) -> "DoseLayer":
        """The summed dose as a PyTorch module, with gradients for weights, leaves, jaws and fluence."""
        from beam3r.api.layer import DoseLayer

        return DoseLayer(*self._prepare(checked := Plan.of(plan)), checked)

    def made_with(self, plan: PlanSource) -> dict[str, str]:
        """The machine, field, position, weights and device of this plan's dose, as its header says them."""
        return self._made_with(self._engine(checked := Plan.of(plan)), checked)

    def patches(self, plan: PlanSource) -> Iterator[Patch]:
        """The maps as the engine holds them, for the package's own use."""
        return self._patches(Plan.of(plan))

    @cached_property
    def _ct(self) -> Image:
        if self._modality == "ct":
            return self._scan.image
        generator = models.ct_generator(self._weights, self._device, self._region)
        with naming(self._source):
            return generator(self._scan.image)

    def _made_with(self, engine: "DoseEngine", plan: Plan) -> dict[str, str]:
        return made_with.joined(self._ct, engine.made_with, plan.beams)

    def _input_files(self, plan: Plan, mask: ImageSource | None) -> Iterator[Path]:
        yield from filter(None, [self._machine_file, *bundle_files(self._weights)])
        yield from image_files(self._path)
        yield from label_map_files(Path(mask) if isinstance(mask, Path | str) else None)
        if isinstance(plan.source, Path):
            yield plan.source

    def _engine(self, plan: Plan) -> "DoseEngine":
        """The engine for a plan, once it has accepted every beam."""
        particle = plan.beams[0].particle
        require_used(self._weights, [particle, "sct"] if self._modality == "mr" else [particle])
        engine = models.dose_engine(particle, self._weights, self._device, self._machine)
        for location, planned in plan.located.items():
            with naming(plan.source, location):
                engine.check(planned.beam)
        return engine

    def _prepare(self, plan: Plan) -> tuple["DoseEngine", "Patient"]:
        engine = self._engine(plan)
        if self._prepared.get(engine.particle, (None,))[0] is not engine:
            ct = self._ct
            with naming(self._source):
                self._prepared[engine.particle] = engine, engine.prepare(ct)
        _, patient = self._prepared[engine.particle]
        with naming(plan.source):
            engine.check_on(patient, {location: planned.beam for location, planned in plan.located.items()})
        return engine, patient

    def _patches(self, plan: Plan) -> Generator[Patch]:
        engine, patient = self._prepare(plan)  # here, so that a refusal does not wait for the first map

        def named() -> Generator[Patch]:
            with naming(plan.source):
                yield from engine.maps(patient, plan.beams)

        return named()

    def _sum(
        self, plan: Plan, weights: list[float], files: list[MapFile], columns: Columns | None, progress: Progress
    ) -> Image:
        from beam3r.io.doses import write_maps_and_sum
        from beam3r.io.runs import Runs

        engine, patient = self._prepare(plan)
        with progress(len(weights)) as advance, naming(plan.source):
            if not files and not columns:
                return engine.summed(patient, plan.beams, weights, advance)
            with closing(engine.maps(patient, plan.beams)) as computed:
                patches = map(columns.add, computed) if columns else computed
                if files:
                    return write_maps_and_sum(patches, self._grid, files, weights, advance)
                total_zyx = np.zeros(self._grid.shape_zyx, np.float32)
                for patch, weight in zip(patches, weights, strict=True):
                    Runs.of(patch, self._grid).add_to(total_zyx, weight)
                    advance()
                return Image(self._grid, total_zyx)

    def _columns(self, plan: Plan, cutoff_percent: float, mask: ImageSource | None) -> Columns:
        return Columns(self._grid, len(plan.located), cutoff_percent, None if mask is None else self._mask(mask))

    def _mask(self, mask: ImageSource) -> np.ndarray:
        name = Path(mask) if isinstance(mask, Path | str) else "mask"
        mask_zyx = np.zeros(self._grid.shape_zyx, bool)
        for layer in mask_layers(name) if isinstance(name, Path) else [as_scan(mask, name).image]:
            require_one_patient({self._source: identity_of(self._scan.image), name: identity_of(layer)})
            mask_zyx |= mask_on_grid(layer, self._grid)
        return mask_zyx

    def _as_image(self, patch: Patch, cropped: bool) -> Image:
        if not cropped:
            return Image(self._grid, patch.expand(self._grid))
        values_zyx = patch.values_zyx if patch.values_zyx.size else np.zeros((1, 1, 1), np.float32)
        return Image(self._grid.crop(patch.start_zyx, as_index(values_zyx.shape)), values_zyx)
