"""Training a dose model on Monte Carlo labels."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from beam3r.devices import network_dtype
from beam3r.nets.bundle import Bundle, bundle_path, save_bundle
from beam3r.training.labels import Label, Scorer, spread_evenly
from beam3r.training.recipes import Recipe, optimiser_and_schedule, select_parameters, symmetric_axes

VALIDATION_MAPS = 200
CUTTING_SHARE = 0.4
NEAR_ONLY_SHARE = 0.75  # of the steps; the far field has few parameters, and costs as much as the rest


class DoseTask:
    clip_norm = 1.0

    def __init__(
        self, start: Bundle, recipe: Recipe, training: list[Label], validation: list[Label], device: torch.device
    ) -> None:
        self._start, self._training, self._validation = start, training, spread_evenly(validation, VALIDATION_MAPS)
        self.model: nn.Module = start.model.to(device)
        config = start.model.config
        start.model.network_dtype = network_dtype(config.preset, device, training=True)
        self.parameters = select_parameters(start.model, recipe.stage)
        self.optimiser, self.schedule = optimiser_and_schedule(config, self.parameters, recipe)
        self._scorer = Scorer(start.model, device)
        self.sample_count, self.validation_count = len(training), len(self._validation)
        self.validates_each_epoch = config.preset == "paper"  # as its schedule needs
        names = "\n".join(f"{label.case.name}/{label.planned.name}" for label in (*training, *validation))
        self.identity: dict[str, Any] = {
            "preset": config.preset,
            "starting bundle": json.dumps(start.provenance),
            "particle": config.particle,
            "nodes": config.lattice.nodes,
            "machines": sorted(map(repr, {label.machine for label in (*training, *validation)})),
            "labels": hashlib.sha256(names.encode()).hexdigest(),
        }

    def loss(self, index: int, rng: np.random.Generator) -> Tensor | None:
        mirrored = tuple(axis for axis in symmetric_axes(self._start.model.config) if rng.random() < 0.5)
        near_only, cuts = rng.random() < NEAR_ONLY_SHARE, rng.random() < CUTTING_SHARE
        return self._scorer.loss(self._training[index], mirrored, near_only, rng if cuts else None)

    def source(self, index: int) -> Path:
        return self._training[index].path

    def validation_loss(self, index: int) -> float | None:
        loss = self._scorer.loss(self._validation[index])
        return None if loss is None else float(loss)

    def path(self, folder: Path) -> Path:
        return bundle_path(folder, self._start.model.config.particle)

    def save(self, folder: Path, record: dict[str, Any]) -> None:
        data = {
            "machine": self._start.model.config.trained_on.summary,
            "maps": len(self._training),
            "patients": sorted({label.patient for label in self._training}),
            "validation_patients": sorted({label.patient for label in self._validation}),
        }
        save_bundle(self.path(folder), Bundle(self._start.model, [*self._start.provenance, record | data]))
