"""One benchmark run, as a record and as tables."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.table import Table

from beam3r.benchmark.invoke import fit_runtime, time_server
from beam3r.benchmark.jobs import REFERENCE_MAPS, Workload
from beam3r.benchmark.stages import time_stages
from beam3r.engine import DoseEngine
from beam3r.io.images import read_ct
from beam3r.io.machines import load_machine
from beam3r.paths import SHIPPED_WEIGHTS
from beam3r.weights import require_used

SAMPLE_MAPS = 15  # for the stages and the peer


def measure(
    workload: Workload,
    maps: int | None,
    machine: str | None,
    weights: Path | None,
    device: str | None,
    peer: bool,
    scratch: Path,
) -> dict[str, Any]:
    require_used(weights, [workload.particle])
    engine = DoseEngine.load(workload.particle, weights, device, None if machine is None else load_machine(machine))
    reference = REFERENCE_MAPS[workload.particle]
    engine.warm_up()
    sample, ct = workload.resized(min(SAMPLE_MAPS, maps or reference)), read_ct(workload.ct_path)
    options = ["--device", str(engine.device), "--weights", str(weights or SHIPPED_WEIGHTS)]
    options += ["--machine", machine] if machine else []
    server = time_server(workload, maps or reference, scratch, options)
    costs = fit_runtime(server.calls)
    record = {
        "particle": workload.particle,
        "size_xyz": ct.grid.shape_zyx[::-1],
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        **engine.made_with,
        **asdict(server),
        **costs,
        "reference_maps": reference,
        "reference_job_s": costs["fixed_s"] + costs["per_image_s"] + reference * costs["per_map_s"],
        "stages": [asdict(stage) for stage in time_stages(engine, sample, scratch)],
    }
    if peer and find_spec("pydosert"):
        from beam3r.benchmark.peer import seconds_per_map

        record["peer"] = {"name": f"PyDoseRT {version('pydosert')}", "per_map_s": seconds_per_map(ct, sample.beams)}
    return record


def tables(record: dict[str, Any]) -> Iterator[Table]:
    size = " x ".join(map(str, record["size_xyz"]))
    title = f"{record['particle']}, {size}, {record['device']}, {record['cores']} cores"
    summary = Table("Whole calls", "", title=title)
    for call in record["calls"]:
        summary.add_row(f"{call['images']} image(s), {call['maps']} map(s)", f"{call['seconds']:.2f} s")
    summary.add_section()
    summary.add_row("Fitted: fixed", f"{record['fixed_s']:.2f} s")
    summary.add_row("Fitted: per image", f"{record['per_image_s']:.2f} s")
    summary.add_row("Fitted: per map", f"{1000 * record['per_map_s']:.1f} ms")
    summary.add_row(f"Fitted: 1 image, {record['reference_maps']} maps", f"{record['reference_job_s']:.1f} s")
    summary.add_row("Start-up", f"{record['start_up_s']:.1f} s")
    if record["peak_memory_mib"] is not None:
        summary.add_row("Peak memory", f"{record['peak_memory_mib']} MiB")
    if peer := record.get("peer"):
        summary.add_section()
        summary.add_row(f"{peer['name']} on the CPU, computing only", f"{1000 * peer['per_map_s']:.1f} ms")
        summary.add_row("Its time over ours", f"{peer['per_map_s'] / max(record['per_map_s'], 1e-9):.2f}")
    yield summary

    stages = Table("Stage", "Per", "ms", "Floor, ms", "Over floor", title="Stages, on one thread")
    for stage in record["stages"]:
        ratio = f"{stage['ms'] / stage['floor_ms']:.1f}" if stage["floor_ms"] else ""
        stages.add_row(stage["name"], stage["per"], f"{stage['ms']:.1f}", f"{stage['floor_ms']:.1f}", ratio)
    yield stages
