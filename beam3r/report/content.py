"""Everything that the page shows, as one JSON document."""

import logging
from importlib.util import find_spec

import numpy as np

from beam3r.evaluation.map_metrics import tissue_mask
from beam3r.evaluation.plan_metrics import Structures, default_prescription_gy
from beam3r.geometry.grid import Grid, Image, as_vector
from beam3r.report import comparison
from beam3r.report.fields import MAX_VIEWS, add_integrated_depth_doses, cardinal_fields, describe_fields
from beam3r.report.layers import Json, dose_layer
from beam3r.report.scan import AIR_HU, describe_scan, is_ct
from beam3r.report.structures import describe_structures
from beam3r.report.study import Study, on_grid, same_grid

MOST_COLOURED = 1.5  # times the 100 % level
NO_GAMMA = "There is no gamma, because pymedphys is not installed. Install beam3r[evaluate]."

log = logging.getLogger(__name__)


def content(study: Study) -> Json:
    """Whatever can be refused comes before gamma, which takes longest."""
    ct, grid = is_ct(study.image), study.dose.grid
    given = {role: _clipped(dose) for role, dose in (("dose", study.dose), ("reference", study.reference)) if dose}
    doses = {role: Image(grid, on_grid(dose, grid)) for role, dose in given.items()}
    peak_gy, peak_mm = _maximum(doses["dose"])
    with study.naming("plan"):
        fields = cardinal_fields(peak_mm) if study.plan is None else describe_fields(study.plan, study.machine)

    structures = target = None
    if study.labels is not None:
        with study.naming("labels"):
            structures = describe_structures(study.labels, study.names or {}, given)
            if study.target_label is not None:
                target = Structures.from_labels(on_grid(study.labels, grid, nearest=True), study.target_label)

    # An MR does not tell air from bone, so all of it counts.
    tissue = tissue_mask(on_grid(study.image, grid, AIR_HU)) if ct else np.ones(grid.shape_zyx, bool)
    level_gy, level_meaning = _full_scale(study, doses, tissue, target)
    add_integrated_depth_doses(fields, doses)
    hottest_gy, hottest_mm = _maximum(Image(grid, doses["dose"].values_zyx * tissue))
    place = ", ".join(f"{mm:.1f}" for mm in peak_mm)
    page: Json = {
        "inputs": _inputs(study, ct),
        "notes": _notes(study, peak_gy),
        "figures": [
            comparison.figure("Maximum dose", peak_gy, "Gy", f"at {place} mm (LPS)" * (peak_gy > 0)),
            comparison.figure("100 % level", level_gy, "Gy", level_meaning),
        ],
        "level_gy": level_gy,
        "top_gy": max(level_gy, min(hottest_gy, MOST_COLOURED * level_gy)),
        "start_mm": hottest_mm,
        "scan": describe_scan(study.image, ct),
        "layers": {role: dose_layer(dose, level_gy) for role, dose in doses.items()},
        "fields": fields,
        "structures": structures,
        "target_label": study.target_label,
    }
    if "reference" in doses:
        pair = doses["reference"], doses["dose"]
        page["typical_difference_percent"] = comparison.typical_difference_percent(*pair, level_gy)
        if study.gamma is not None and find_spec("pymedphys") is None:
            log.warning(NO_GAMMA)
            page["notes"].append(NO_GAMMA)
        elif study.gamma is not None:
            log.info("Computing gamma, %s", study.gamma)
            pass_rate, page["layers"]["gamma"] = comparison.gamma(*pair, level_gy, study.gamma)
            page["figures"].append(pass_rate)
        page["figures"] += comparison.scores(*pair, tissue, level_gy, target)
    return page


def _clipped(dose: Image) -> Image:
    values = dose.values_zyx.astype(np.float32, copy=False)
    return Image(dose.grid, values.clip(0) if values.min() < 0 else values)


def _maximum(dose: Image) -> tuple[float, tuple[float, float, float]]:
    """Its value and place. Without dose, the middle of the grid."""
    index_zyx = np.unravel_index(dose.values_zyx.argmax(), dose.grid.shape_zyx)
    peak_gy = float(dose.values_zyx[index_zyx])
    return peak_gy, as_vector(dose.grid.to_mm((index_zyx if peak_gy else np.array(dose.grid.shape_zyx) // 2)[::-1]))


def _full_scale(
    study: Study, doses: dict[str, Image], tissue_zyx: np.ndarray, target: Structures | None
) -> tuple[float, str]:
    """The dose that percentages refer to: the prescription, with the default of `beam3r evaluate`."""
    if study.prescription_gy is not None:
        return study.prescription_gy, "the prescription"
    for role in sorted(doses, key=lambda role: role != "reference"):
        if (level_gy := default_prescription_gy(doses[role].values_zyx, tissue_zyx, target)) > 0:
            return level_gy, f"the {role}'s " + ("target D95 / 0.95" if target else "maximum in tissue")
    return 1.0, f"arbitrary: there is no dose in {'the target' if target else 'tissue'}"


def _inputs(study: Study, ct: bool) -> list[tuple[str, str, str]]:
    """What each input is, its file and its size. Folders are left out, since they often carry a patient's name."""
    titles = {"image": "CT" if ct else "Image, not in HU", "dose": "Dose", "reference": "Reference", "labels": "Labels"}
    rows = [(role, title, _size(image.grid)) for role, title in titles.items() if (image := getattr(study, role))]
    if study.plan:
        kind = {"photon": "photon control point", "proton": "proton beamlet"}[study.plan[0].beam.particle]
        rows.append(("plan", "Plan", f"{len(study.plan):,} {kind}{'s' * (len(study.plan) > 1)}"))
    files = {role: path.name for role, path in study.files.items() if not path.is_dir()}
    return [(title, files.get(role, ""), size) for role, title, size in rows]


def _size(grid: Grid) -> str:
    times = " \N{MULTIPLICATION SIGN} ".join
    return f"{times(map(str, grid.shape_zyx[::-1]))} voxels of {times(f'{mm:.3g}' for mm in grid.spacing_xyz_mm)} mm"


def _notes(study: Study, peak_gy: float) -> list[str]:
    notes = []
    if peak_gy == 0:
        notes.append("The dose is zero everywhere.")
    if study.reference is not None and not same_grid(study.reference.grid, study.dose.grid):
        notes.append(
            "The reference has another grid. It is interpolated onto the dose's, is 0 Gy beyond its own,"
            " and is not compared beyond the dose's."
        )
    if study.plan and study.plan[0].beam.particle == "photon" and len(study.plan) > MAX_VIEWS:
        notes.append(f"The beam's-eye view shows an even sample of the {len(study.plan):,} control points.")
    return notes
