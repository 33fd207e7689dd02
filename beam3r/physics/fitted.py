"""Fitted constants that follow the spectrum: a matrix with a row for each of `Spectrum.terms`."""

import torch
from torch import Tensor, nn


def by_spectrum(typical: Tensor, terms: int, per_hardness: Tensor | None = None) -> nn.Parameter:
    """All in one matrix, so that an optimiser can see how the constants trade against each other."""
    rows = torch.zeros(terms, typical.numel())
    rows[0] = typical.flatten()
    if terms > 1 and per_hardness is not None:
        rows[1] = per_hardness.flatten()
    return nn.Parameter(rows)
