"""The stated limits, tried in processes whose memory is capped, and a server's memory over many jobs."""

import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import httpx2
import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.io.plans import beam_entry, write_plan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")

# Each thread's stack counts against the cap. A tuned allocator would hide what users get.
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")} | {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")
}


def capped(cap_gib, *arguments):
    """Runs Python with that much writable memory."""
    command = ["sh", "-c", f'ulimit -d {int(cap_gib * 2**20)}; exec "$@"', "sh", sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)


def refusal(cap_gib, folder):
    result = capped(cap_gib, "-m", "beam3r", "dose", folder / "ct.mha", folder / "plan.json", "-o", folder / "dose.mha")
    assert result.returncode == 1 and re.fullmatch("error: .*\n", result.stderr), result.stderr
    assert {path.name for path in folder.iterdir()} == {"ct.mha", "plan.json"}
    return result.stderr


def write_water(path, size_xyz, slices_stored):
    """A compressed MetaImage of 1 mm voxels, made without holding it."""
    stream = zlib.compressobj(1)
    body = b"".join(stream.compress(bytes(2 * size_xyz[0] * size_xyz[1])) for _ in range(slices_stored))
    header = "NDims = 3\nDimSize = {} {} {}\nElementType = MET_SHORT\nCompressedData = True\nElementDataFile = LOCAL\n"
    path.write_bytes(header.format(*size_xyz).encode() + body + stream.flush())


def test_one_slice_too_many_is_refused_from_the_header(tmp_path, aim):
    write_plan(tmp_path / "plan.json", [aim("proton", 0)])
    write_water(tmp_path / "ct.mha", (512, 512, 1025), slices_stored=1)
    assert "more than the limit of 268,435,456 voxels" in refusal(0.5, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_the_largest_image_gives_its_dose_in_8_gib(tmp_path, aim, particle):
    write_plan(tmp_path / "plan.json", [aim(particle, 0, (256.0, 256.0, 512.0))])
    write_water(tmp_path / "ct.mha", (512, 512, 1024), slices_stored=1024)
    result = capped(8, "-m", "beam3r", "dose", tmp_path / "ct.mha", tmp_path / "plan.json", "-o", tmp_path / "dose.mha")
    assert result.returncode == 0, result.stderr
    dose = sitk.ReadImage(tmp_path / "dose.mha")
    assert dose[256, 20, 512] > 100 * dose[256, 20, 200] >= 0


@pytest.mark.slow
@pytest.mark.parametrize("cap_gib", [0.5, 2])
def test_too_little_memory_is_named_and_leaves_no_file(tmp_path, aim, cap_gib):
    write_plan(tmp_path / "plan.json", [aim("proton", 0, (256.0, 256.0, 512.0))])
    write_water(tmp_path / "ct.mha", (512, 512, 1024), slices_stored=1024)
    assert "out of memory" in refusal(cap_gib, tmp_path)


@pytest.mark.slow
def test_the_most_control_points_are_read_in_2_gib(tmp_path, aim):
    beam = beam_entry(aim("photon", 0))
    point = {"gantry_angle": 0, "mlc_left_int_mm": [-10] * 80, "mlc_right_int_mm": [10] * 80}
    text = json.dumps({"beams": [beam | {"control_points": [point] * 100_000}]}, separators=(",", ":"))
    assert 0.9 < (tmp_path / "plan.json").write_text(text) / 2**26 < 1  # so this is the largest JSON as well
    script = "import sys; from beam3r.io.plans import read_plan; print(len(read_plan(sys.argv[1])))"
    result = capped(2, "-c", script, tmp_path / "plan.json")
    assert result.stdout == "100000\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("item", ["{},", "[],"])
def test_the_largest_json_of_tiny_items_is_refused_in_1_gib(tmp_path, item):
    write_water(tmp_path / "ct.mha", (16, 16, 16), slices_stored=16)
    (tmp_path / "plan.json").write_text("[" + item * (2**26 // len(item) - 1) + "0]")
    assert "limit of 100,000 maps" in refusal(1, tmp_path)


@pytest.mark.slow
def test_200_jobs_through_one_server_keep_its_memory_flat(tmp_path, aim):
    """Both particles on the shipped weights, with a new grid and beam each time, and a bad job now and then."""
    rng, job, resident_mib, held = np.random.default_rng(0), tmp_path / "input", [], set()
    (folder := job / "images/radiation-dose-calculation-source-ct-image-1").mkdir(parents=True)

    def write_job(particle, bad):
        ct = sitk.GetImageFromArray(np.zeros(rng.integers([10, 24, 24], [16, 36, 36]), np.int16))
        ct.SetSpacing((2.0, 2.0, 3.0))
        sitk.WriteImage(ct, folder / "ct.mha")
        beam = beam_entry(aim(particle, rng.uniform(0, 360), (24.0, 24.0, 15.0), rng.uniform(40, 70)))
        (entry,) = beam["control_points"] if particle == "photon" else beam["rays"][0]["beamlets"]
        entry["output_info"] = {"output_file_idx": 0, "idx_in_output": int(bad), "minimum_cutoff": 1e-9}
        for old in job.glob("*.json"):
            old.unlink()
        metadata = [{"image_file_idx": 0, "beams": [beam]}]
        (job / f"stacked-{particle}-beam-level-metadata.json").write_text(json.dumps(metadata))

    command = [sys.executable, "-m", "beam3r", "serve", "--port", "0", "--input", job, "--output", tmp_path / "output"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as server,
        httpx2.Client(timeout=300, trust_env=False) as client,
    ):
        try:
            url = next(line for line in server.stdout if line.startswith("Ready on")).split()[-1]
            for number in range(220):  # the first twenty fill the allocator's pools
                write_job(("photon", "proton")[number % 2], bad := number % 25 == 24)
                assert client.post(f"{url}/invoke").status_code == (422 if bad else 201)
                if number >= 20:
                    process = Path(f"/proc/{server.pid}")
                    resident_mib.append(int(re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())[1]) / 1024)
                    held.add(len(list((process / "fd").iterdir())))
        finally:
            server.terminate()
    medians_mib = np.median(np.reshape(resident_mib, (4, 50)), axis=1)
    print(f"resident MiB, as medians of fifty jobs: {medians_mib.round(1)}")
    assert medians_mib[-1] - medians_mib[0] < 10  # the allocator's high-water mark moves in steps of a few MiB
    assert max(held) - min(held) <= 1  # the client's connection may lapse
