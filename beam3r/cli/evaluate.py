"""beam3r evaluate"""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import progress
from beam3r.cli.options import (
    Device,
    Gamma,
    GammaCutoff,
    GammaLocal,
    GammaMm,
    GammaPercent,
    MachineName,
    Scheduler,
    Weights,
)
from beam3r.errors import InputError


def evaluate(
    reference: Annotated[
        Path,
        typer.Argument(metavar="REFERENCE", help="A case (NAME.json, image/ct.mha, dose/), or a folder of cases."),
    ],
    predicted: Annotated[
        Path | None,
        typer.Argument(
            metavar="PREDICTED",
            help="Folder of maps, with a subfolder for each of several cases. [default: computed]",
        ),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write all scores here.")
    ] = None,
    per_map: Annotated[bool, typer.Option("--per-map", help="Print a row for each map.")] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Leave out beams that have no reference map.")] = False,
    prescription: Annotated[
        float | None,
        typer.Option(
            metavar="GY", help="[default: the reference plan's target D95 / 0.95, or else its maximum in tissue]"
        ),
    ] = None,
    gamma: Gamma = True,
    gamma_percent: GammaPercent = 1.0,
    gamma_mm: GammaMm = 1.0,
    gamma_local: GammaLocal = True,
    gamma_cutoff: GammaCutoff = 10.0,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Label map for the DVH score, or its path within each case.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="N|NAME", help="The target; the others are organs.")] = None,
    machine: MachineName = None,
    weights: Weights = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Score dose maps against a reference, with the DoseRAD2026 metrics.

    With --json, a second run over a folder of cases scores only those that failed or have changed.

    \b
    Examples:
      beam3r evaluate cases --json scores.json
      beam3r evaluate cases/1THB016 maps --gamma-global --gamma-percent 2 --gamma-mm 2
      beam3r evaluate cases --labels image/labels.mha --target 1
    """
    if predicted is not None and (machine or weights or device):
        raise InputError(f"{predicted}: --machine, --weights and --device apply only when no predictions are given")

    from rich.console import Console

    from beam3r.cohort.evaluate import EvaluationRequest, evaluation_jobs, input_files, results
    from beam3r.cohort.runner import failures, require_success, run_cases
    from beam3r.evaluation import report
    from beam3r.evaluation.cases import reference_folders
    from beam3r.evaluation.gamma import GammaCriteria
    from beam3r.evaluation.scoring import PlanOptions
    from beam3r.io.files import Staging, writing
    from beam3r.io.label_maps import label_or_name
    from beam3r.io.machines import load_machine, machine_file

    cases = reference_folders(reference.absolute(), partial)
    if labels is not None and len(cases) == 1 and labels.exists():
        labels = labels.absolute()
    criteria = GammaCriteria(gamma_percent, gamma_mm, gamma_local, gamma_cutoff) if gamma else None
    options = PlanOptions(prescription, criteria, labels, label_or_name(target))
    predicted, weights, beside = (path and path.absolute() for path in (predicted, weights, json_path))
    chosen = None if machine is None else load_machine(machine)
    request = EvaluationRequest(options, predicted, partial, weights, device, beside, chosen)
    jobs = evaluation_jobs(cases, request)

    with Staging(chain(input_files(cases, request), [machine_file(machine)])) as staging:
        reserved = staging.add(json_path) if json_path else None
        outcomes = run_cases(jobs, scheduler, progress)
        if not (scored := results(outcomes)):
            require_success(outcomes)
        if reserved is not None:
            with writing(reserved):
                reserved.write_text(report.as_json(scored, options, failures(outcomes)), "utf-8")
    for table in report.tables(scored, options, per_map):
        Console().print(table, "")
    require_success(outcomes)
