"""The dose of every case of a data set."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from beam3r.api.calculator import DoseCalculator, Modality, Written
from beam3r.api.models import weights_digest
from beam3r.cohort.records import record_path, unless_finished
from beam3r.cohort.runner import Job, Outcome
from beam3r.errors import InputError
from beam3r.io.cases import CaseFolder, list_cases, map_path
from beam3r.io.files import Staging
from beam3r.io.image_files import image_files
from beam3r.io.images import FORMATS, is_rtdose
from beam3r.io.label_maps import label_map_files
from beam3r.io.machines import MachineSource, load_machine, machine_file
from beam3r.io.plans import read_plan
from beam3r.progress import Progress


@dataclass(frozen=True)
class DoseRequest:
    """The options of `beam3r dose`. For a data set, the first three are folders and `mask` lies within each case."""

    output: Path
    per_map: Path | None = None
    influence: Path | None = None
    cutoff_percent: float = 0.0
    mask: Path | None = None
    modality: Modality = "ct"
    region: str | None = None
    weights: Path | None = None
    device: str | None = None
    machine: MachineSource | None = None

    def run(self, image: Path, plan: Path, progress: Progress) -> Written:
        return DoseCalculator(
            image,
            modality=self.modality,
            region=self.region,
            weights=self.weights,
            device=self.device,
            machine=self.machine,
        ).write(
            plan,
            self.output,
            per_map=self.per_map,
            influence=self.influence,
            cutoff_percent=self.cutoff_percent,
            mask=self.mask,
            progress=progress,
        )


def dose_jobs(root: Path, request: DoseRequest) -> dict[str, Job]:
    cases = list_cases(root.absolute())
    for folder in filter(None, (request.output, request.per_map, request.influence)):
        if folder.is_file() or is_rtdose(folder) or folder.name.lower().endswith((*FORMATS, ".npz")):
            raise InputError(f"{folder}: expected a folder, because a data set gives a file for each case")
    requests = {case: _for_case(request, case) for case in cases}
    across_cases = Staging(_input_files(requests))  # a case by itself knows only its own
    for own in requests.values():
        for path in filter(None, (own.output, own.influence)):
            across_cases.check(path)
    return {case.name: partial(_dose_case, case, own) for case, own in requests.items()}


def _input_files(requests: dict[CaseFolder, DoseRequest]) -> Iterator[Path]:
    for case, request in requests.items():
        yield case.plan_path
        yield from image_files(case.image_path(request.modality))
        yield from label_map_files(request.mask)


def _for_case(request: DoseRequest, case: CaseFolder) -> DoseRequest:
    return replace(
        request,
        output=request.output.absolute() / f"{case.name}.mha",
        per_map=request.per_map and request.per_map.absolute() / case.name,
        influence=request.influence and request.influence.absolute() / f"{case.name}.npz",
        mask=request.mask and case.folder / request.mask,
        machine=machine_file(request.machine) or request.machine,
        weights=request.weights and request.weights.absolute(),
    )


def _dose_case(case: CaseFolder, request: DoseRequest, progress: Progress) -> Outcome:
    image, request = case.image_path(request.modality), replace(request, machine=request.machine or case.machine())
    machine = request.machine and load_machine(request.machine)
    maps = [map_path(request.per_map, planned) for planned in read_plan(case.plan_path)] if request.per_map else []
    return unless_finished(
        record_path(request.output.parent, request.output.name),
        (request.modality, request.region, request.cutoff_percent, machine, weights_digest(request.weights)),
        [case.plan_path, *image_files(image), *label_map_files(request.mask)],
        [*filter(None, [request.output, request.influence]), *maps],
        lambda: Outcome(summary=str(request.run(image, case.plan_path, progress))),
    )
