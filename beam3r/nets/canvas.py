"""Running the network on a batch of maps of different sizes, in a few fixed shapes that CUDA graphs can replay."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from beam3r.kernels.packing import PHASES, pack
from beam3r.kernels.transfer import upload
from beam3r.nets.layout import Layout
from beam3r.nets.model import DoseModel
from beam3r.physics.bragg import scaled_energy
from beam3r.physics.view import BeamView

# Sizes in packed cells. The largest canvas bounds the GPU's memory; a map beyond it runs alone.
ROWS = 512
PLANES = 48, 72, 96, 128, 160
SLICES = {"photon": (48, 64, 96, 128), "proton": (16, 24, 40)}
GRAPH_TOLERANCE = 1e-2  # relative norm; a replay runs the same kernels, so any real fault is far above this

log = logging.getLogger("beam3r")


def _packed_shape(view: BeamView) -> tuple[int, int, int]:
    planes, rows, slices = view.lattice.shape
    return planes // 2, rows // 2, slices


class Canvas:
    """Each map's outputs are those that it has alone, up to rounding. For one thread, in inference mode."""

    def __init__(self, model: DoseModel, device: torch.device) -> None:
        self._model, self._device, self._slices = model, device, SLICES[model.config.particle]
        network = model.config.network
        self._levels = sum(layer.kind == "down" for layer in network.encoder)
        self._gap_cells = max(network.mix_kernel // 2, 1)  # at the coarsest level
        self._channels = PHASES * network.inputs, network.decoder[-1].width
        # Every shape is a view of the same memory, at the address that its graph knows.
        cells = PLANES[-1] * ROWS * self._slices[-1]
        self._memory = [
            torch.empty(cells * count, dtype=model.network_dtype, device=device) for count in self._channels
        ]
        self._by_row = torch.zeros(3, ROWS, device=device)
        self.graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}

    def outputs(self, views: Sequence[BeamView]) -> Iterator[Tensor]:
        """The network's packed outputs, in order. Use each before asking for the next."""
        waiting: list[BeamView] = []
        for view in views:
            planes, _, slices = _packed_shape(view)
            alone = planes > PLANES[-1] or slices > self._slices[-1] or self._rows(view) > ROWS
            if alone or sum(map(self._rows, [*waiting, view])) > ROWS:
                yield from self._together(waiting)
                waiting = []
            if alone:
                yield self._model.outputs(view)
            else:
                waiting.append(view)
        yield from self._together(waiting)

    def capture(self) -> None:
        """Record a CUDA graph for each shape. If that fails, the same kernels are launched one by one."""
        try:
            with torch.cuda.device(self._device):
                pool = torch.cuda.graph_pool_handle()
                for shape in itertools.product(PLANES[::-1], self._slices[::-1]):  # the first one's memory fits all
                    self.graphs[shape] = self._captured(shape, pool)
        except RuntimeError as error:
            self.graphs.clear()
            log.warning("The network runs without CUDA graphs: %s", " ".join(str(error).split())[:300])
        torch.cuda.empty_cache()

    def _captured(self, shape: tuple[int, int], pool: tuple[int, int]) -> torch.cuda.CUDAGraph:
        inputs, outputs = self._buffers(shape)
        inputs.uniform_()
        self._by_row.copy_(upload(np.array([*shape, 0])[:, None], self._device))
        self._run(shape)  # also lets cuDNN plan and Triton compile, which a capture must not see
        expected, graph = outputs.to(torch.float32, copy=True), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            self._run(shape)
        outputs.zero_()
        graph.replay()
        if not (outputs - expected).norm() <= GRAPH_TOLERANCE * expected.norm():
            raise RuntimeError("a replay differs from the run that it recorded")
        return graph

    def _rows(self, view: BeamView) -> int:
        return ((_packed_shape(view)[1] >> self._levels) + self._gap_cells) << self._levels

    def _buffers(self, shape: tuple[int, int]) -> Iterator[Tensor]:
        for memory, channels in zip(self._memory, self._channels, strict=True):
            size = shape[0], ROWS, shape[1], channels
            yield memory[: math.prod(size)].view(size).permute(0, 3, 1, 2)

    def _run(self, shape: tuple[int, int]) -> None:
        (inputs, outputs), layout = self._buffers(shape), Layout(self._by_row, *shape, self._levels)
        with self._model.precision(self._device):
            outputs.copy_(self._model.network(layout.cleared(inputs), layout=layout))

    def _together(self, views: list[BeamView]) -> Iterator[Tensor]:
        if not views:
            return
        most_planes, _, most_slices = np.max([_packed_shape(view) for view in views], axis=0)
        shape = min(n for n in PLANES if n >= most_planes), min(n for n in self._slices if n >= most_slices)
        (inputs, outputs), by_row, boxes, first = self._buffers(shape), np.zeros((3, ROWS)), [], 0
        for view in views:
            planes, rows, slices = _packed_shape(view)
            by_row[:, first : first + rows] = np.c_[[planes, slices, scaled_energy(view.energy_mev)]]
            boxes.append(np.s_[:planes, :, first : first + rows, :slices])
            inputs[boxes[-1]] = pack(*view.inputs)
            first += self._rows(view)
        self._by_row.copy_(upload(by_row, self._device))
        if shape in self.graphs:
            self.graphs[shape].replay()
        else:
            self._run(shape)
        for box in boxes:
            yield outputs[box].float()
