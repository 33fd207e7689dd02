"""Monte Carlo labels for every case. Each case keeps its own account of what is finished."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from beam3r.cohort.runner import Job, Outcome
from beam3r.io.cases import list_cases
from beam3r.progress import Progress
from beam3r.simulation.labels import Drawing, Simulation, case_name, draw_case, simulate_case


def simulation_jobs(root: Path, simulation: Simulation) -> dict[str, Job]:
    """For the cases that `root` holds."""
    return {case.name: partial(_simulate, case.folder, simulation) for case in list_cases(root.absolute())}


def drawing_jobs(
    root: Path, cts: Sequence[Path], variants: int, phantoms: int, drawing: Drawing, simulation: Simulation
) -> dict[str, Job]:
    wanted: list[tuple[Path | None, int]] = [(None, variant) for variant in range(phantoms)]
    wanted += [(path.absolute(), variant) for path in cts for variant in range(variants)]
    wanted.sort(key=lambda pair: pair[1])  # a run cut short still has every patient
    return {
        case_name(path, variant): partial(_draw_and_simulate, root.absolute(), path, variant, drawing, simulation)
        for path, variant in wanted
    }


def _draw_and_simulate(
    root: Path, ct_path: Path | None, variant: int, drawing: Drawing, simulation: Simulation, progress: Progress
) -> Outcome:
    return _simulate(draw_case(root, ct_path, variant, drawing), simulation, progress)


def _simulate(folder: Path, simulation: Simulation, progress: Progress) -> Outcome:
    count = simulate_case(folder, simulation, progress)
    return Outcome(summary=f"{count} map{'s' * (count > 1)} simulated", skipped=count == 0)
