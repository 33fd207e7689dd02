"""What the trainer needs to know of the thing that it trains."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Task(Protocol):
    model: nn.Module  # everything that a checkpoint holds
    parameters: dict[str, nn.Parameter]  # those that are trained
    optimiser: Optimizer
    schedule: LRScheduler
    clip_norm: float
    sample_count: int  # in an epoch
    validation_count: int
    validates_each_epoch: bool
    identity: dict[str, Any]  # a run resumes only if this is unchanged

    def loss(self, index: int, rng: np.random.Generator) -> Tensor | None:
        """Of one training sample, or None if it has nothing to teach."""
        ...

    def source(self, index: int) -> Path:
        """The file to name if that sample's loss is not finite."""
        ...

    def validation_loss(self, index: int) -> float | None: ...

    def path(self, folder: Path) -> Path:
        """Of the bundle."""
        ...

    def save(self, folder: Path, record: dict[str, Any]) -> None:
        """Write the bundle, with the trainer's record of this run added to its provenance."""
        ...
