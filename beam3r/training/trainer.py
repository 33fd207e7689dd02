"""The one training loop. Every random draw follows from the seed and the step, so it resumes exactly."""

import dataclasses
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
from beam3r.training.recipes import Recipe
from beam3r.training.task import Task

CHECKPOINT = "checkpoint.pt"
CHECKPOINT_STEPS = 100
VALIDATIONS = 4  # in a run, unless the task validates once an epoch

log = logging.getLogger("beam3r")


class Trainer:
    """Writes into `folder` a checkpoint, TensorBoard logs, and the bundle that did best on validation."""

    def __init__(self, task: Task, recipe: Recipe, folder: Path, accelerator: Accelerator) -> None:
        if task.path(folder).exists() and not (folder / CHECKPOINT).exists():
            raise InputError(f"{task.path(folder)}: training would overwrite it; use another --output")
        self.task, self.recipe, self.folder, self.accelerator = task, recipe, folder, accelerator
        self.model, self.parameters = task.model, task.parameters
        self.optimiser, self.schedule = task.optimiser, task.schedule
        epoch_steps = -(-task.sample_count // recipe.batch)
        self.validation_steps = epoch_steps if task.validates_each_epoch else -(-recipe.steps // VALIDATIONS)
        self.step, self.best_loss, self.seconds = 0, float("inf"), 0.0
        self.identity = dataclasses.asdict(recipe) | task.identity
        self._order = lru_cache(2)(
            lambda epoch: np.random.default_rng([recipe.seed, epoch]).permutation(task.sample_count)
        )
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
            epoch, turn = divmod(draw, self.task.sample_count)
            index = self._order(epoch)[turn]
            if (loss := self.task.loss(index, rng)) is not None:
                if not loss.isfinite():
                    cause = f"the loss is not finite at step {self.step}; lower --learning-rate"
                    raise InputError(f"{self.task.source(index)}: {cause}")
                (loss / batch).backward()
                total += loss.detach() / batch
        self._share_gradients()
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.task.clip_norm)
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
        """Without validation data, the latest weights are kept."""
        mean = None
        if self.task.validation_count:
            self.model.eval()
            own = range(self.accelerator.process_index, self.task.validation_count, self.accelerator.num_processes)
            losses = [loss for index in own if (loss := self.task.validation_loss(index)) is not None]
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
            self.task.save(self.folder, self._record(mean))

    def _record(self, validation_loss: float | None) -> dict[str, Any]:
        return dataclasses.asdict(self.recipe) | {
            "kept_step": self.step,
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
        if changed := [key for key, value in self.identity.items() if state["identity"].get(key, value) != value]:
            raise InputError(
                f"{path}: this run began with other {', '.join(changed)}; repeat those, or use another folder"
            )
        if state["model"].keys() != self._parts()["model"].state_dict().keys():
            raise InputError(
                f"{path}: another release began this run; continue with --from {self.folder} in a new folder"
            )
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.step, self.best_loss, self.seconds = state["progress"]
        log.info("%s: resuming at step %d", path, self.step)
