"""Where several maps lie in one tensor, and what keeps a network from mixing them."""

import torch
from torch import Tensor
from torch.nn import functional

PLANES, SLICES, ENERGY = range(3)


class Layout:
    """Maps side by side along the rows, each from plane 0 and slice 0, with empty rows between them.

    `by_row` gives each row its map's planes, slices and scaled energy; empty rows have no planes. Clearing everything
    outside the maps after each layer is the zero padding that each would have had alone.
    """

    def __init__(self, by_row: Tensor, planes: int, slices: int, levels: int) -> None:
        plane, column = (torch.arange(count, device=by_row.device) for count in (planes, slices))
        outside = (plane[:, None, None] >= by_row[PLANES, :, None]) | (column >= by_row[SLICES, :, None])
        self._outside = {slices: outside[:, None]}
        for _ in range(levels):  # a strided convolution drops an odd last row or slice
            outside = functional.max_pool2d(outside.float(), 2) > 0
            self._outside[outside.shape[2]] = outside[:, None]
        coarsest = by_row[:, :: 2**levels]
        self._plane, self._planes = plane, coarsest[PLANES].long()
        self.energies = coarsest[ENERGY].repeat_interleave(outside.shape[2])  # of each sequence

    def cleared(self, x: Tensor) -> Tensor:
        return x.masked_fill_(self._outside[x.shape[3]], 0)

    def extended(self, x: Tensor) -> Tensor:
        """At the coarsest level, each map with its last plane repeated to the end."""
        source = torch.minimum(self._plane[:, None], (self._planes - 1).clamp(min=0))
        return x.gather(0, source[:, None, :, None].expand_as(x))

    def reversed(self, tokens: Tensor) -> Tensor:
        """Each sequence backwards, with what lies past its map's end still last. A prefix counts as the map's."""
        sequences, length, _ = tokens.shape
        ends = (self._planes + length - len(self._plane)).repeat_interleave(sequences // len(self._planes))[:, None]
        place = torch.arange(length, device=tokens.device)
        return tokens.gather(1, torch.where(place < ends, ends - 1 - place, place)[..., None].expand_as(tokens))
