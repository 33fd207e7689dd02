"""Everything that the page shows, as one JSON document."""

import logging
from dataclasses import replace

import numpy as np

from beam3r.evaluation.comparison import Comparison
from beam3r.evaluation.dose_kinds import kind_notes, unweighted
from beam3r.evaluation.gamma import GammaCriteria
from beam3r.evaluation.map_metrics import tissue_mask
from beam3r.evaluation.plan_metrics import Structures, default_prescription_gy
from beam3r.evaluation.structure_dose import uncovered_percent, voxel_doses_gy
from beam3r.geometry.grid import Grid, Image, as_vector
from beam3r.geometry.sampling import sample
from beam3r.report import comparison
from beam3r.report.fields import MAX_VIEWS, add_integrated_depth_doses, cardinal_fields, describe_fields
from beam3r.report.layers import Json, dose_layer
from beam3r.report.scan import describe_scan, is_ct
from beam3r.report.structures import describe_structures
from beam3r.report.study import Study

MOST_COLOURED = 1.5  # times the 100 % level

log = logging.getLogger(__name__)


def content(study: Study) -> Json:
    """Whatever can be refused comes before gamma, which takes longest."""
    ct = is_ct(study.image)
    doses = {role: _clipped(unweighted(dose, study.rbe)) for role, dose in study.doses.items()}
    peak_gy, peak_mm = _maximum(doses["dose"])
    with study.naming("plan"):
        plan, scanned = study.plan, study.image.patient_position
        fields = cardinal_fields(peak_mm) if plan is None else describe_fields(plan, study.machine, scanned)
    with study.naming("reference"):
        compared = Comparison(doses["reference"], doses["dose"]) if "reference" in doses else None
    labels, target = study.label_map, None
    if labels and study.target_label is not None:
        with study.naming("labels"):
            target = Structures.around(labels, study.target_label, study.image.grid)

    tissue = {role: _tissue(study.image, ct, dose.grid) for role, dose in doses.items()}
    level_gy, level_meaning = _full_scale(study, doses, tissue, target)
    on_one_grid = {"dose": compared.shared_dose, "reference": compared.shared_reference} if compared else doses
    add_integrated_depth_doses(fields, on_one_grid)
    hottest_gy, hottest_mm = _maximum(Image(study.dose.grid, doses["dose"].values_zyx * tissue["dose"]))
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
        "structures": describe_structures(labels, doses) if labels else None,
        "target_label": target.target.label if target else None,
    }
    if compared:
        _add_comparison(page, compared, study.gamma)
        page["figures"] += comparison.score_figures(compared.scores(level_gy, tissue["reference"], target))
    return page


def _add_comparison(page: Json, compared: Comparison, gamma: GammaCriteria | None) -> None:
    level_gy = page["level_gy"]
    difference_gy = compared.shared_dose.values_zyx - compared.shared_reference.values_zyx
    page["layers"]["difference"] = dose_layer(Image(compared.reference.grid, difference_gy), level_gy)
    page["typical_difference_percent"] = np.nan_to_num(compared.typical_difference_percent(level_gy), nan=100)
    page["notes"] += comparison.extent_notes(compared, level_gy)
    if gamma is not None:
        log.info("Computing gamma, %s", gamma)
        pass_rate, page["layers"]["gamma"] = comparison.gamma(compared, level_gy, gamma)
        page["figures"].append(pass_rate)


def _clipped(dose: Image) -> Image:
    values = dose.values_zyx.astype(np.float32, copy=False)
    return replace(dose, values_zyx=values.clip(0) if values.min() < 0 else values)


def _tissue(image: Image, ct: bool, grid: Grid) -> np.ndarray:
    """An MR does not tell air from bone, so all of it counts."""
    return tissue_mask(sample(image, grid)) if ct else np.ones(grid.shape_zyx, bool)


def _maximum(dose: Image) -> tuple[float, tuple[float, float, float]]:
    """Its value and place. Without dose, the middle of the grid."""
    index_zyx = np.unravel_index(dose.values_zyx.argmax(), dose.grid.shape_zyx)
    peak_gy = float(dose.values_zyx[index_zyx])
    return peak_gy, as_vector(dose.grid.to_mm((index_zyx if peak_gy else np.array(dose.grid.shape_zyx) // 2)[::-1]))


def _full_scale(
    study: Study, doses: dict[str, Image], tissue: dict[str, np.ndarray], target: Structures | None
) -> tuple[float, str]:
    """The dose that percentages refer to: the prescription, with the default of `beam3r evaluate`."""
    if study.prescription_gy is not None:
        return study.prescription_gy, "the prescription"
    for role in sorted(doses, key=lambda role: role != "reference"):
        if (level_gy := default_prescription_gy(doses[role], tissue[role], target)) > 0:
            if target is None:
                return level_gy, f"the {role}'s maximum in tissue"
            beyond = uncovered_percent(voxel_doses_gy(target.target, doses[role]))
            return level_gy, f"the {role}'s target D95 / 0.95" + f"; {beyond:.3g} % is off its grid" * (beyond > 0)
    return 1.0, f"arbitrary: there is no dose in {'the target' if target else 'tissue'}"


def _inputs(study: Study, ct: bool) -> list[tuple[str, str, str]]:
    """What each input is, its file, its size and what made it. Folders are left out: they often name a patient."""
    titles = {"image": "CT" if ct else "Image, not in HU", "dose": "Dose", "reference": "Reference"}
    rows = [(role, title, _size(image.grid)) for role, title in titles.items() if (image := getattr(study, role))]
    if study.label_map:
        grids = study.label_map.grids
        rows.append(("labels", "Labels", f"masks on {len(grids)} grids" if grids[1:] else _size(grids[0])))
    if study.plan:
        kind = {"photon": "photon control point", "proton": "proton beamlet"}[study.plan[0].beam.particle]
        rows.append(("plan", "Plan", f"{len(study.plan):,} {kind}{'s' * (len(study.plan) > 1)}"))
    files = {role: path.name for role, path in study.files.items() if not path.is_dir()}
    origins = [
        (f"{title}: {key}", "", value)
        for role, title in titles.items()
        if (image := getattr(study, role))
        for key, value in image.made_with.items()
    ]
    return [(title, files.get(role, ""), size) for role, title, size in rows] + origins


def _size(grid: Grid) -> str:
    times = " \N{MULTIPLICATION SIGN} ".join
    return f"{times(map(str, grid.shape_zyx[::-1]))} voxels of {times(f'{mm:.3g}' for mm in grid.spacing_xyz_mm)} mm"


def _notes(study: Study, peak_gy: float) -> list[str]:
    notes = [note for role, dose in study.doses.items() for note in kind_notes(role, dose, study.rbe)]
    for note in notes:
        log.warning(note)
    if peak_gy == 0:
        notes.append("The dose is zero everywhere.")
    if study.plan and study.plan[0].beam.particle == "photon" and len(study.plan) > MAX_VIEWS:
        notes.append(f"The beam's-eye view shows an even sample of the {len(study.plan):,} control points.")
    return notes
