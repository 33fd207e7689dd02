"""The scores of every case of a data set."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from beam3r.api.models import weights_digest
from beam3r.cohort.records import record_path, unless_finished
from beam3r.cohort.runner import Job, Outcome
from beam3r.errors import InputError
from beam3r.evaluation import predictions
from beam3r.evaluation.cases import open_case
from beam3r.evaluation.scoring import CaseResult, PlanOptions, score_case
from beam3r.io.cases import CaseFolder, map_path
from beam3r.io.image_files import image_files
from beam3r.io.label_maps import label_map_files
from beam3r.io.made_with import for_log
from beam3r.machine import Machine
from beam3r.progress import Progress
from beam3r.weights import bundle_files


@dataclass(frozen=True)
class EvaluationRequest:
    """Without `predicted`, the engine computes the maps. Finished cases are noted beside `json_path`, if given."""

    options: PlanOptions
    predicted: Path | None = None
    skip_missing_maps: bool = False
    weights: Path | None = None
    device: str | None = None
    json_path: Path | None = None
    machine: Machine | None = None


def evaluation_jobs(cases: list[CaseFolder], request: EvaluationRequest) -> dict[str, Job]:
    if request.predicted is not None and not request.predicted.is_dir():
        raise InputError(f"{request.predicted}: no such folder")
    return {case.name: partial(_evaluate_case, case, request, len(cases) == 1) for case in cases}


def input_files(cases: list[CaseFolder], request: EvaluationRequest) -> Iterator[Path]:
    yield from bundle_files(request.weights)
    yield from (case.machine_path for case in cases)
    labels = request.options.labels
    for case in cases:
        yield from (case.plan_path, case.record_path)
        folders = [case.dose_folder, case.noise_folder]
        if root := request.predicted:
            folders += [
                root / case.name,
                root / case.name / "dose",
                *([root, root / "dose"] if len(cases) == 1 else []),
            ]
        maps = (path for folder in folders for path in folder.glob("*.mha"))
        yield from image_files(case.ct_path, *maps)
        yield from label_map_files(labels and case.folder / labels)


def results(outcomes: dict[str, Outcome]) -> list[CaseResult]:
    return [CaseResult(**outcome.result) for outcome in outcomes.values() if not outcome.error]


def _evaluate_case(folder: CaseFolder, request: EvaluationRequest, lone: bool, progress: Progress) -> Outcome:
    case, options = open_case(folder, request.skip_missing_maps), request.options
    map_folders = [case.dose_folder, case.noise_folder]
    if request.predicted is None:
        machine = request.machine or case.machine()
        predict: predictions.Predictor = predictions.FromEngine(request.weights, request.device, machine)
        model = weights_digest(request.weights), machine
    else:
        map_folders.append(predictions.find_folder(request.predicted, case, lone))
        predict, model = predictions.from_folder(map_folders[-1]), None

    def score() -> Outcome:
        with progress(len(case.beams)) as advance:
            result = score_case(case, predict, options, advance)
        if not isinstance(predict, predictions.FromEngine):
            return Outcome(asdict(result), "scored")
        return Outcome(asdict(replace(result, made_with=predict.made_with)), f"scored; {for_log(predict.made_with)}")

    if lone or request.json_path is None:
        return score()
    inputs = [
        case.plan_path,
        case.ct_path,
        case.record_path,
        *label_map_files(options.labels and case.folder / options.labels),
    ]
    inputs += [map_path(maps, planned) for maps in map_folders for planned in case.beams]
    settings = options, model, [maps.resolve() for maps in map_folders]
    record = record_path(request.json_path.parent, f"{request.json_path.name}/{case.name}")
    return unless_finished(record, settings, inputs, [], score)
