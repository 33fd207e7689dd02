"""Training a synthetic-CT generator of either preset."""

import hashlib
import json
from abc import ABC, abstractmethod
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer, lr_scheduler

from beam3r.devices import has_bfloat16
from beam3r.errors import InputError
from beam3r.mr.body import find_body
from beam3r.mr.bundles import GeneratorBundle, generator_path, save_generator
from beam3r.mr.networks import patch_discriminator
from beam3r.simulation.fields import Sampling, ramp
from beam3r.simulation.mr_contrast import tissue_signal
from beam3r.simulation.mr_scanner import acquire
from beam3r.training.recipes import WARM_UP_STEPS, WEIGHT_DECAY, Recipe
from beam3r.training.sct_slabs import draw_slab
from beam3r.training.sct_subjects import Subject, Volumes, load_volumes
from beam3r.training.soap import Soap

SUBJECTS_IN_MEMORY = 64
SLABS, REAL_SLABS = 8, 4  # in a sample of the lean preset; all are real if there are only pairs
PLANES_YX = (128, 128), (128, 160), (128, 192), (160, 192)
BONE_WEIGHT, REGION_WEIGHT, REGION_PIXELS = 1.0, 0.5, 8
LOSS_FLOOR = 0.02
MISREGISTRATION_MM = 4.0
PUBLISHED_DECAY = 1e-4


def default_learning_rate(start: GeneratorBundle) -> float:
    if start.model.config.preset == "paper":
        return 1e-4
    return 3e-4 if start.provenance else 3e-3


class _SctTask(ABC):
    model: nn.Module
    optimiser: Optimizer
    schedule: lr_scheduler.LRScheduler

    def __init__(
        self,
        start: GeneratorBundle,
        recipe: Recipe,
        training: list[Subject],
        held_out: list[Subject],
        device: torch.device,
    ) -> None:
        self._history, self._training, self._validation, self._device = start.provenance, training, held_out, device
        self._generator, self._config = start.model.to(device), start.model.config
        self._volumes = lru_cache(SUBJECTS_IN_MEMORY)(lambda subject: load_volumes(subject, self._config.voxel_xyz_mm))
        self.sample_count, self.validation_count = len(training), len(held_out)
        self._set_up(recipe)
        # Everything is read now, for a bad file must not end a run hours in.
        self._weights = {subject: self._volumes(subject).slice_weights.mean() for subject in (*held_out, *training)}
        self.parameters = dict(self.model.named_parameters())
        names = "\n".join(subject.patient for subject in (*training, *held_out))
        self.identity: dict[str, Any] = asdict(self._config) | {
            "starting bundle": json.dumps(start.provenance),
            "patients": hashlib.sha256(names.encode()).hexdigest(),
        }

    @abstractmethod
    def _set_up(self, recipe: Recipe) -> None:
        """Make the model, the optimiser and the schedule."""

    def source(self, index: int) -> Path:
        return self._training[index].ct_path

    def validation_loss(self, index: int) -> float:
        """The mean absolute error in the body, in HU."""
        volumes = self._volumes(self._validation[index])
        signal = _simulated(volumes, index) if volumes.signal_zyx is None else volumes.signal_zyx.float()
        hu = self._generator.translate(signal.to(self._device), volumes.body_zyx.to(self._device), volumes.box).cpu()
        return float((hu - volumes.hu_zyx[volumes.box])[volumes.body_zyx[volumes.box]].abs().mean())

    def path(self, folder: Path) -> Path:
        return generator_path(folder, self._config)

    def save(self, folder: Path, record: dict[str, Any]) -> None:
        data = {
            "pairs": [subject.patient for subject in self._training if subject.mr_path],
            "simulated_from": [subject.patient for subject in self._training if not subject.mr_path],
            "validation_patients": [subject.patient for subject in self._validation],
        }
        save_generator(self.path(folder), GeneratorBundle(self._generator, [*self._history, record | data]))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=has_bfloat16(self._device))


class LeanSctTask(_SctTask):
    clip_norm, validates_each_epoch = 1.0, False

    def _set_up(self, recipe: Recipe) -> None:
        self.model = self._generator
        groups = ({"params": [p], "weight_decay": WEIGHT_DECAY * (p.ndim > 1)} for p in self.model.parameters())
        self.optimiser = Soap(groups, recipe.learning_rate)
        self.schedule = lr_scheduler.LambdaLR(
            self.optimiser, lambda step: min((step + 1) / WARM_UP_STEPS, 1, 1.5 * (1 - step / recipe.steps))
        )
        pairs, lone = ([s for s in self._training if bool(s.mr_path) == paired] for paired in (True, False))
        self._pools = [pairs or lone] * REAL_SLABS + [lone or pairs] * (SLABS - REAL_SLABS)
        # Beside simulated MR, whose geometry is exact, pairs teach only contrast, and their registration is doubted.
        self._trusted = [not (pairs and lone)] * REAL_SLABS + [True] * (SLABS - REAL_SLABS)

    def loss(self, index: int, rng: np.random.Generator) -> Tensor:
        """Each step mixes several patients, so they are drawn here and not by `index`."""
        shape_yx = PLANES_YX[rng.integers(len(PLANES_YX))]
        subjects = [self._draw_subject(pool, rng) for pool in self._pools]
        slabs = [
            draw_slab(self._volumes(subject), self._config, shape_yx, rng, 0.0 if trusted else MISREGISTRATION_MM)
            for subject, trusted in zip(subjects, self._trusted, strict=True)
        ]
        signal, hu = (torch.stack(part).to(self._device) for part in zip(*slabs, strict=True))
        if self._history:  # trained weights keep their norms' statistics; those of so few slices would be noise
            self._generator.eval()
        with self._autocast():
            output = self._generator(signal)
        error = (self._generator.to_hu(output) - hu) / self._config.hu_std
        # Plain errors would fit medians, which lose thin bone and shorten every path. Dose follows local means.
        bone = (ramp(hu, 100, 300) * error.abs()).mean((1, 2, 3))
        regions = functional.avg_pool2d(error, REGION_PIXELS).abs().mean((1, 2, 3))
        each = error.abs().mean((1, 2, 3)) + error.new_tensor(self._trusted) * (
            BONE_WEIGHT * bone + REGION_WEIGHT * regions
        )
        return (each + LOSS_FLOOR).sqrt().mean()  # the root keeps the worst images from drowning out the usual ones

    def _draw_subject(self, pool: list[Subject], rng: np.random.Generator) -> Subject:
        weights = np.array([self._weights[subject] for subject in pool])
        return pool[rng.choice(len(pool), p=weights / weights.sum())]


class PaperSctTask(_SctTask):
    clip_norm, validates_each_epoch = float("inf"), True

    def _set_up(self, recipe: Recipe) -> None:
        if lone := next((s for s in (*self._training, *self._validation) if not s.mr_path), None):
            raise InputError(f"{lone.ct_path}: a CT without an MR; the paper preset trains on pairs only")
        torch.manual_seed(recipe.seed)
        self._discriminator = patch_discriminator().to(self._device)
        self.model = nn.ModuleDict({"generator": self._generator, "discriminator": self._discriminator})
        groups = [  # without decay, AdamW is the discriminator's Adam
            {"params": list(self._generator.parameters()), "weight_decay": PUBLISHED_DECAY},
            {"params": list(self._discriminator.parameters()), "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, recipe.learning_rate)
        self.schedule = lr_scheduler.ConstantLR(self.optimiser, 1.0)
        # The authors' settings: 50 on the photon grid, whose voxels are cubes, and the paper's 100 otherwise.
        self._error_weight = 50 if np.ptp(self._config.voxel_xyz_mm) < 0.1 else 100

    def loss(self, index: int, rng: np.random.Generator) -> Tensor:
        """The sum of both networks' losses. Each one's gradient reaches that network alone."""
        from beam3r.training.sct_patches import draw_patches

        patches = draw_patches(self._volumes(self._training[index]), self._config.window_zyx, rng)
        signal, hu, body = (values.to(self._device) for values in patches)
        real, fake = (hu - self._config.hu_mean) / self._config.hu_std, self._generator(signal)
        return published_losses(self._discriminator, real, fake, body, self._error_weight).sum()


def task_for(
    start: GeneratorBundle, recipe: Recipe, training: list[Subject], held_out: list[Subject], device: torch.device
) -> LeanSctTask | PaperSctTask:
    task = LeanSctTask if start.model.config.preset == "lean" else PaperSctTask
    return task(start, recipe, training, held_out, device)


def published_losses(discriminator: nn.Module, real: Tensor, fake: Tensor, body: Tensor, error_weight: float) -> Tensor:
    """The generator's and the discriminator's least-squares losses."""
    frozen = {name: parameter.detach() for name, parameter in discriminator.named_parameters()}
    fooled = (torch.func.functional_call(discriminator, frozen, fake) - 1).square().mean()
    judged = (discriminator(real) - 1).square().mean() + discriminator(fake.detach()).square().mean()
    return torch.stack([error_weight * (body * (fake - real).square()).mean() + fooled, judged / 2])


def _simulated(volumes: Volumes, seed: int) -> Tensor:
    """One fixed MR of a whole CT, in units of bright tissue."""
    assert volumes.parts_zyx is not None
    rng, (pixel_mm, _, slice_mm) = np.random.default_rng(seed), volumes.grid.spacing_xyz_mm
    at = Sampling.of(torch.arange(len(volumes.hu_zyx)) * slice_mm, volumes.hu_zyx.shape[1:], pixel_mm)
    signal = acquire(
        tissue_signal(volumes.hu_zyx.float(), volumes.parts_zyx, at, rng), volumes.body_zyx.float(), at, rng
    )
    return signal / find_body(signal, volumes.grid.spacing_xyz_mm)[1]
