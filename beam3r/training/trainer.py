"""One training loop for both presets. Every random draw follows from the seed and the step, so it resumes exactly."""

import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import ReduceLROnPlateau

from beam3r.errors import InputError
from beam3r.io.files import Staging, writing
from beam3r.nets.bundle import Bundle, bundle_path, save_bundle
from beam3r.training.labels import Label, Scorer, spread_evenly
from beam3r.training.recipes import Recipe, optimiser_and_schedule, select_parameters, symmetric_axes

CHECKPOINT = "checkpoint.pt"
CHECKPOINT_STEPS = 100
VALIDATION_MAPS = 200
LEAN_VALIDATIONS = 4  # in a run; paper validates once an epoch, as its schedule needs
CLIP_NORM = 1.0
NEAR_ONLY_SHARE = 0.75  # of the steps; the far field has few parameters, and costs as much as the rest

log = logging.getLogger("beam3r")


class Trainer:
    """Writes into `folder` a checkpoint, TensorBoard logs, and the bundle that did best on validation."""

    def __init__(
        self,
        start: Bundle,
        recipe: Recipe,
        training: list[Label],
        validation: list[Label],
        folder: Path,
        accelerator: Accelerator,
    ) -> None:
        self.accelerator, self.recipe, self.folder, self.history = accelerator, recipe, folder, start.provenance
        self.training, self.validation = training, spread_evenly(validation, VALIDATION_MAPS)
        self.model = start.model.to(accelerator.device)
        config = self.model.config
        if config.preset == "paper" and _has_bfloat16(accelerator.device):
            self.model.network_dtype = torch.bfloat16
        self.parameters = select_parameters(self.model, recipe.stage)
        self.optimiser, self.schedule = optimiser_and_schedule(config, self.parameters, recipe)
        self.scorer = Scorer(self.model, accelerator.device)
        epoch_steps = -(-len(training) // recipe.batch)
        self.validation_steps = epoch_steps if config.preset == "paper" else -(-recipe.steps // LEAN_VALIDATIONS)
        self.step, self.best_loss, self.seconds = 0, float("inf"), 0.0
        names = "\n".join(f"{label.case.name}/{label.planned.name}" for label in (*training, *validation))
        self.identity = dataclasses.asdict(recipe) | {
            "preset": config.preset,
            "starting bundle": json.dumps(self.history),
            "particle": config.particle,
            "nodes": config.lattice.nodes,
            "labels": hashlib.sha256(names.encode()).hexdigest(),
        }
        self._order = lru_cache(2)(lambda epoch: np.random.default_rng([recipe.seed, epoch]).permutation(len(training)))
        if (folder / CHECKPOINT).exists():
            self._resume()

    def run(self, progress: Callable[[], object] = lambda: None) -> None:
        self.accelerator.init_trackers("tensorboard")
        recent = []
        while self.step < self.recipe.steps:
            started = time.perf_counter()
            recent.append(self._train_step())
            self.step += 1
            self.seconds += time.perf_counter() - started
            self.accelerator.log(
                {"loss/training": recent[-1], "rate": self.optimiser.param_groups[-1]["lr"]}, self.step
            )
            last = self.step == self.recipe.steps
            validating = last or self.step % self.validation_steps == 0
            if validating:
                self._validate()
            if (validating or self.step % CHECKPOINT_STEPS == 0) and self.accelerator.is_main_process:
                log.info("step %d: training loss %.5g", self.step, np.mean(recent))
                recent.clear()
                self._checkpoint()
            progress()
        self.accelerator.end_training()

    def _train_step(self) -> float:
        self.model.train()
        self.optimiser.zero_grad()
        batch, total = self.recipe.batch, torch.zeros(1, device=self.accelerator.device)
        for place in range(self.accelerator.process_index, batch, self.accelerator.num_processes):
            draw = self.step * batch + place
            rng = np.random.default_rng([self.recipe.seed, draw, 1])
            torch.manual_seed(int(rng.integers(2**62)))  # for dropout
            epoch, index = divmod(draw, len(self.training))
            mirrored = tuple(axis for axis in symmetric_axes(self.model.config) if rng.random() < 0.5)
            label = self.training[self._order(epoch)[index]]
            if (loss := self.scorer.loss(label, mirrored, near_only=rng.random() < NEAR_ONLY_SHARE)) is not None:
                if not loss.isfinite():
                    raise InputError(f"{label.path}: the loss is not finite at step {self.step}; lower --learning-rate")
                (loss / batch).backward()
                total += loss.detach() / batch
        self._share_gradients()
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), CLIP_NORM)
        self.optimiser.step()
        if not isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step()
        return float(self.accelerator.reduce(total, "sum"))

    def _share_gradients(self) -> None:
        """One sum over the processes. DDP's hooks would wait for ever on a process whose beam missed the patient."""
        if self.accelerator.num_processes == 1:
            return
        parameters = list(self.parameters.values())
        own = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        shared = self.accelerator.reduce(own, "sum").split([p.numel() for p in parameters])
        for parameter, gradient in zip(parameters, shared, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))

    @torch.no_grad()
    def _validate(self) -> None:
        """Without validation labels, the latest weights are kept."""
        mean = None
        if self.validation:
            self.model.eval()
            own = self.validation[self.accelerator.process_index :: self.accelerator.num_processes]
            losses = [float(loss) for label in own if (loss := self.scorer.loss(label)) is not None]
            sums = torch.tensor([sum(losses), len(losses)], device=self.accelerator.device).float()
            total, count = self.accelerator.reduce(sums, "sum").tolist()
            mean = total / max(count, 1)
            self.accelerator.log({"loss/validation": mean}, self.step)
            if isinstance(self.schedule, ReduceLROnPlateau):
                self.schedule.step(mean)
            if self.accelerator.is_main_process:
                log.info("step %d: validation loss %.5g", self.step, mean)
            if mean >= self.best_loss:
                return
            self.best_loss = mean
        if self.accelerator.is_main_process:
            bundle = Bundle(self.model, [*self.history, self._record(mean)])
            save_bundle(bundle_path(self.folder, self.model.config.particle), bundle)

    def _record(self, validation_loss: float | None) -> dict[str, Any]:
        return dataclasses.asdict(self.recipe) | {
            "kept_step": self.step,
            "maps": len(self.training),
            "patients": sorted({label.patient for label in self.training}),
            "validation_patients": sorted({label.patient for label in self.validation}),
            "validation_loss": validation_loss,
            "device": f"{self.accelerator.num_processes} x {self.accelerator.device.type}",
            "minutes": round(self.seconds / 60, 1),
        }

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimiser": self.optimiser, "schedule": self.schedule}

    def _checkpoint(self) -> None:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        state |= {"identity": self.identity, "progress": (self.step, self.best_loss, self.seconds)}
        with Staging() as staging, writing(self.folder / CHECKPOINT):
            torch.save(state, staging.add(self.folder / CHECKPOINT))

    def _resume(self) -> None:
        path = self.folder / CHECKPOINT
        state = torch.load(path, "cpu", weights_only=True)
        if changed := [key for key, value in self.identity.items() if state["identity"].get(key) != value]:
            raise InputError(
                f"{path}: this run began with other {', '.join(changed)}; repeat those, or use another folder"
            )
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.step, self.best_loss, self.seconds = state["progress"]
        log.info("%s: resuming at step %d", path, self.step)


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. PyTorch also claims it for a T4, where it is emulated."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
