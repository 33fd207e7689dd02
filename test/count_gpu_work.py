"""Count what the GPU path asks of a device, without one: python test/count_gpu_work.py [MAPS]

A job runs on the CPU first, and then on PyTorch's meta device, which has shapes but no values. That run fails on any
hidden wait for a value, and on any tensor left on the host. A launch is a PyTorch operation that computes or copies, a
call of a Triton twin, or a graph replay; cuBLAS and cuDNN may split one into several.
"""

import sys
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import ExitStack
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from beam3r.engine import DoseEngine
from beam3r.engine.dose_engine import GPU_BATCH
from beam3r.geometry.grid import Grid, Image
from beam3r.kernels import transfer
from beam3r.kernels.dispatch import Operation
from beam3r.plan.beams import Beamlet, ControlPoint

JOBS = {"photon": (181, (150, 250, 250), (2.0, 2.0, 2.0)), "proton": (500, (110, 450, 450), (1.0, 1.0, 3.0))}
CUTOFF_GY = {"photon": 1e-7, "proton": 1e-6}
META = torch.device("meta")
TWIN_LAUNCHES = {"integrate_fan": 2, "follow_paths": 2}  # the others make one


class Launches(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        inputs, outputs = ([t for t in tree_leaves(x) if isinstance(t, torch.Tensor)] for x in (arguments, result))
        if not outputs or not outputs[0].is_meta or "empty" in function.__name__:
            return result
        if inputs and not inputs[0].is_meta:
            self.counts.update({"uploads": 1, "bytes up": outputs[0].nbytes})
        elif function.__name__.split(".")[0].endswith("_") or not any(is_view(outputs[0], t) for t in inputs):
            self.counts["launches"] += 1
        return result


def is_view(tensor, of):
    return tensor.untyped_storage()._cdata == of.untyped_storage()._cdata


def at_once(function, *arguments):
    """Dispatch modes belong to a thread, so the engine's worker must not run."""
    future = Future()
    future.set_result(function(*arguments))
    return future


def count(model, ct, beams, cutoff_gy, graphs=True):
    """The counts for each map."""
    counts, shapes, fetched, call = Counter(), deque(), deque(), Operation.__call__

    def operation(self, *arguments):
        if "cuda" not in self.twins or self.plain.__name__ == "scan_tensors":  # a replay leaves out the scan's calls
            if "cuda" not in self.twins or not arguments[0].is_meta:
                return call(self, *arguments)
            shapes.appendleft(arguments[0].shape)
        if not arguments[0].is_meta:
            shapes.append((result := call(self, *arguments)).shape)
            return result
        assert all(a.is_meta for a in arguments if isinstance(a, torch.Tensor))
        counts["launches"] += TWIN_LAUNCHES.get(self.plain.__name__, 1)
        return torch.empty(shapes.popleft(), device=META)

    def fetch(tensor):
        if not tensor.is_meta:
            fetched.append(tensor.numpy())
            return tensor.numpy
        values = fetched.popleft()
        assert values.shape == tensor.shape
        counts.update({"downloads": 1, "bytes down": values.nbytes, "waits": values.ndim == 1})
        return lambda: values

    with ExitStack() as patches:
        patches.enter_context(patch.object(Operation, "__call__", operation))
        for module in [m for name, m in sys.modules.items() if name.startswith("beam3r.")]:
            if module is not transfer and getattr(module, "fetch", None) is transfer.fetch:
                patches.enter_context(patch.object(module, "fetch", fetch))
        patches.enter_context(patch.object(transfer, "fetch", fetch))
        for device in transfer.HOST, META:
            engine = DoseEngine(deepcopy(model), device, GPU_BATCH[model.config.particle])
            engine._pool = SimpleNamespace(submit=at_once)
            if graphs:  # the network's values do not change the counts
                engine.canvas._run = lambda shape: counts.update(launches=1)
                engine.canvas._memory[1].zero_()
            patient = engine.prepare(ct)
            counts.clear()
            with Launches(counts):
                deque(engine.maps(patient, beams, [cutoff_gy] * len(beams)), maxlen=0)
    return {name: total / len(beams) for name, total in counts.items()}


def thorax(shape_zyx, spacing_xyz_mm):
    """An elliptic body with two lungs, a tumour, a spine and ribs, centred on the origin."""
    grid = Grid(shape_zyx, spacing_xyz_mm, tuple(((1 - np.array(shape_zyx[::-1])) / 2 * spacing_xyz_mm).tolist()))
    z, y, x = np.ix_(*((np.arange(n) - (n - 1) / 2) * s for n, s in zip(shape_zyx, spacing_xyz_mm[::-1], strict=True)))
    radius, hu = np.hypot(x / 175, y / 120), np.full(shape_zyx, -1024, np.int16)
    for region, value in [
        (radius < 1, 30),
        ((abs(radius - 0.87) < 0.04) & (z % 30 < 12), 500),
        (np.hypot((abs(x) - 75) / 60, y / 80) < np.sqrt((1 - (z / 130) ** 2).clip(0)), -780),
        (np.hypot(x, y - 75) < 20, 400),
        (np.hypot(x - 60, y) < np.sqrt((20**2 - z**2).clip(0)), 40),
    ]:
        np.copyto(hu, value, where=region)
    return Image(grid, hu)


def beams_of(particle, count, machine):
    """An arc of ragged apertures around the tumour, or three fields of spots."""
    rng = np.random.default_rng(0)
    for index in range(count):
        if particle == "photon":
            left, right = np.pad(rng.uniform(5, 50, (2, 22)).round() * [[-1], [1]], [(0, 0), (29, 29)]).tolist()
            yield ControlPoint(2.0 * index - 180, (60.0, 0.0, 0.0), 1000.0, tuple(left), tuple(right))
        else:
            angle, target = np.radians(20 + 70 * (index % 3)), rng.uniform(-25, 25, 3) + np.array([60, 0, 0])
            source = target + 1000 * np.array([np.sin(angle), -np.cos(angle), 0])
            yield Beamlet(tuple(source.tolist()), tuple(target.tolist()), float(rng.choice(machine.energy_mev)))


if __name__ == "__main__":
    for particle, (maps, *geometry) in JOBS.items():
        model = DoseEngine.load(particle, device="cpu").model
        beams = list(beams_of(particle, maps, model.config.beam_model))
        beams = beams[:: max(maps // int(sys.argv[1]), 1)][: int(sys.argv[1])] if sys.argv[1:] else beams
        counts = count(model, thorax(*geometry), beams, CUTOFF_GY[particle])
        print(
            f"{particle}, for each of {len(beams)} maps:", ", ".join(f"{n:,.2f} {name}" for name, n in counts.items())
        )
