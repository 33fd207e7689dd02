"""Count what the GPU path asks of a device, without one: python test/count_gpu_work.py [MAPS]

A job runs on the CPU first, and then on PyTorch's meta device, which has shapes but no values. That run fails on any
hidden wait for a value, and on any tensor left on the host. A launch is a PyTorch operation that computes or copies, a
call of a Triton twin, or a graph replay; cuBLAS and cuDNN may split one into several.
"""

import runpy
import sys
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from beam3r.engine import DoseEngine
from beam3r.engine.dose_engine import GPU_BATCH
from beam3r.kernels import transfer
from beam3r.kernels.dispatch import Operation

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


if __name__ == "__main__":
    check = runpy.run_path(str(Path(__file__).with_name("gpu_check.py")))
    for particle, (maps, *geometry) in check["JOBS"].items():
        beams = list(check["beams_of"](particle, maps))
        beams = beams[:: max(maps // int(sys.argv[1]), 1)][: int(sys.argv[1])] if sys.argv[1:] else beams
        model = DoseEngine.load(particle, device="cpu").model
        counts = count(model, check["thorax"](*geometry), beams, check["CUTOFF_GY"][particle])
        print(
            f"{particle}, for each of {len(beams)} maps:", ", ".join(f"{n:,.2f} {name}" for name, n in counts.items())
        )
