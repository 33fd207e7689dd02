"""Labelled beams for training: simulated cases or the DoseRAD2026 folder, split by patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from beam3r.engine.patient import Patient
from beam3r.engine.resampler import coverage
from beam3r.errors import InputError
from beam3r.evaluation.cases import Case, find_cases
from beam3r.evaluation.map_metrics import tissue_mask
from beam3r.geometry.grid import box_at
from beam3r.io.cases import PHANTOM, VARIANT_SEPARATOR, map_path
from beam3r.io.files import naming
from beam3r.io.images import read_ct, read_image, read_on_grid
from beam3r.machine import Machine, challenge_machine
from beam3r.machine.catalogue import differing_keys
from beam3r.nets.model import DoseModel
from beam3r.plan.beams import PlannedBeam, positioned
from beam3r.training.consistency import dependence_on_ends
from beam3r.training.losses import Comparison, lean_loss, published_loss

PATIENTS_IN_MEMORY = 64
DOSE_SCALE_MAPS = 40
CACHE_BYTES = 5 * 2**30
NEAR_FLOOR = 0.01  # of the dose scale


@dataclass(frozen=True, eq=False)
class Label:
    case: Case
    planned: PlannedBeam
    machine: Machine
    machine_is_assumed: bool = False

    @property
    def path(self) -> Path:
        return map_path(self.case.folder / "dose", self.planned)

    @property
    def patient(self) -> str:
        return self.case.name.split(VARIANT_SEPARATOR)[0]


def find_labels(folders: Sequence[Path], machine: Machine | None = None) -> list[Label]:
    """Every map that has been simulated so far, all of one particle.

    Cases that record no machine have the given one, or else the challenge's.
    """
    labels = []
    for case in (case for folder in folders for case in find_cases(folder, partial=True)):
        if (own := case.machine()) and machine and (keys := differing_keys(machine, own)):
            raise InputError(f"{case.folder}: {keys[0]}: this case records another machine than {machine.name}")
        its = own or machine or challenge_machine(case.beams[0].beam.particle)
        labels += [Label(case, planned, its, not (own or machine)) for planned in case.beams]
    for label in labels:
        if (particle := label.planned.beam.particle) != labels[0].planned.beam.particle:
            raise InputError(f"{label.case.plan_path}: a {particle} plan, unlike {labels[0].case.plan_path}")
    return labels


def split_by_patient(labels: list[Label], validation_share: float, seed: int) -> tuple[list[Label], list[Label]]:
    """Training and validation labels. No patient is in both; phantoms always train."""
    patients = sorted({label.patient for label in labels} - {PHANTOM})
    count = min(int(np.ceil(validation_share * len(patients))), max(len(patients) - 1, 0))
    held_out = set(np.random.default_rng(seed).permutation(patients)[:count])
    return [x for x in labels if x.patient not in held_out], [x for x in labels if x.patient in held_out]


def spread_evenly(labels: list[Label], most: int) -> list[Label]:
    """A fixed random choice, because a stride through an arc would keep to a few angles."""
    return [labels[index] for index in sorted(np.random.default_rng(0).permutation(len(labels))[:most])]


def estimate_dose_scale_gy(labels: list[Label]) -> float:
    """The largest dose in tissue, over a sample of the maps. In air the largest value would be noise."""
    tissue = lru_cache(1)(lambda path: tissue_mask(read_ct(path).values_zyx))
    chosen = spread_evenly(labels, DOSE_SCALE_MAPS)
    return max(float((read_image(label.path).values_zyx * tissue(label.case.ct_path)).max()) for label in chosen)


class Scorer:
    """The loss of a model on a label, through the same path that computes dose for users."""

    def __init__(self, model: DoseModel, device: torch.device) -> None:
        self._model, self._device = model, device
        self._patient = lru_cache(PATIENTS_IN_MEMORY)(self._prepare)
        self._cache: dict[Label, tuple[Tensor, float]] = {}
        self._cached_bytes = 0

    def _prepare(self, ct_path: Path) -> tuple[Patient, Tensor]:
        ct = read_ct(ct_path)
        with naming(ct_path), torch.no_grad():
            patient = Patient(ct, self._model, self._device)
        return patient, torch.from_numpy(patient.upright(tissue_mask(ct.values_zyx)).copy())

    def _dose(self, label: Label, patient: Patient, tissue: Tensor) -> tuple[Tensor, float]:
        """The label in half precision, in units of the dose scale, and its total over tissue in Gy."""
        if label in self._cache:
            return self._cache[label]
        dose_gy = torch.from_numpy(
            patient.upright(read_on_grid(label.path, patient.grid)).astype(np.float32, order="C")
        )
        scaled = (dose_gy / self._model.config.dose_scale_gy).clamp_(max=torch.finfo(torch.half).max).half()
        found = scaled, float((dose_gy * tissue).sum())
        if self._cached_bytes < CACHE_BYTES:  # labels come round in turn, so evicting would only churn
            self._cache[label] = found
            self._cached_bytes += scaled.nbytes
        return found

    def loss(
        self,
        label: Label,
        mirrored_axes: tuple[int, ...] = (),
        near_only: bool = False,
        cutting: np.random.Generator | None = None,
    ) -> Tensor | None:
        """None for a beam that misses the patient. `near_only` leaves out the faint far field, which is most voxels.

        With `cutting`, a linear model's network also runs on a random part of its lattice, and should agree.
        """
        patient, tissue = self._patient(label.case.ct_path)
        scale_gy = self._model.config.dose_scale_gy
        planned = positioned(label.planned.beam, patient.position)
        patient, beam = patient.facing(planned)
        if (view := self._model.physics(patient.anatomy, beam, label.machine)) is None:
            return None
        outputs = self._model.outputs(view, mirrored_axes) if self._model.needs_network else None
        terms = self._model.terms_from(view, outputs)
        if (found := patient.dose(terms, NEAR_FLOOR * scale_gy * near_only)) is None:
            return None
        start, predicted = found
        box = box_at(start, predicted.shape)
        scaled, total_gy = self._dose(label, patient, tissue)
        dose_gy = scaled[box].to(predicted).mul_(scale_gy)
        width_mm, _, slice_mm = patient.grid.spacing_xyz_mm
        in_tissue, label_total = tissue[box].to(predicted), None if near_only else total_gy
        pair = Comparison(planned, predicted, dose_gy, in_tissue, label_total, slice_mm / width_mm)
        if self._model.config.preset == "lean":
            loss = lean_loss(pair)
            if cutting and self._model.config.linear and outputs is not None and outputs.requires_grad:
                loss = (loss**2 + dependence_on_ends(self._model, view, outputs, mirrored_axes, cutting)).sqrt()
            return loss
        covered = patient.dose([coverage(terms[0])])
        assert covered is not None
        return published_loss(pair, covered[1] > 0.5, scale_gy)
