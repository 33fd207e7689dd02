"""Optimise a photon and a proton plan on the phantom, and write everything that a real study has."""

from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from beam3r.api.calculator import DoseCalculator
from beam3r.demo.beams import photon_beams, proton_beams
from beam3r.demo.phantom import NAMES, TARGET, draw_phantom
from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io.files import Staging, destination
from beam3r.io.images import write_image
from beam3r.io.plans import read_plan, write_plan
from beam3r.progress import Progress, silent
from beam3r.report import write_report

PRESCRIPTION_GY = 2.0
EVENNESS = 0.03  # of a map's norm in the target: the cost of a weight, which keeps a few beams from taking all
PARTICLE_FILES = "plan.json", "dose.mha", "report.html"


def write_demo(
    folder: Path, weights: Path | None = None, device: str | None = None, progress: Progress = silent
) -> list[Path]:
    """Write all files or none, and return their paths."""
    plans = {"photon": photon_beams(), "proton": proton_beams()}
    names = ["phantom.mha", "labels.mha", *(f"{particle}-{name}" for particle in plans for name in PARTICLE_FILES)]
    paths = [folder / name for name in names]
    # They have plain names, and may be the user's own.
    if taken := [path for path in paths if destination(path).exists()]:
        raise InputError(f"{taken[0]}: exists already; give the demo a new folder")
    with Staging() as staging:
        reserved = {path.name: staging.add(path, path.suffix) for path in paths}
        ct, labels = draw_phantom()
        write_image(reserved["phantom.mha"], ct)
        write_image(reserved["labels.mha"], labels)
        calculator = DoseCalculator(ct, weights=weights, device=device)
        for particle, beams in plans.items():
            plan_path, dose_path, report_path = (reserved[f"{particle}-{name}"] for name in PARTICLE_FILES)
            matrix = calculator.influence(beams, progress=progress)
            beam_weights = _uniform_weights(matrix[np.flatnonzero(labels.values_zyx == TARGET)].toarray())
            write_plan(plan_path, beams, beam_weights.tolist())
            dose_gy = (matrix @ beam_weights.astype(np.float32)).reshape(ct.grid.shape_zyx)
            dose = Image(ct.grid, dose_gy, made_with=calculator.made_with(beams))
            write_image(dose_path, dose)
            title = f"Demo: {PRESCRIPTION_GY:g} Gy of {particle}s"
            write_report(report_path, ct, dose, plan=read_plan(plan_path), labels=labels, names=NAMES, title=title)
    return paths


def _uniform_weights(in_target: np.ndarray) -> np.ndarray:
    """Non-negative least squares against the prescription."""
    voxels, count = in_target.shape
    penalty = EVENNESS * np.linalg.norm(in_target, axis=0).mean() * np.eye(count)
    weights, _ = nnls(np.r_[in_target, penalty], np.r_[np.full(voxels, PRESCRIPTION_GY), np.zeros(count)])
    return weights.round(1)
