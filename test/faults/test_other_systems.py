"""Windows and macOS, as far as Linux can stand in for them."""

import os
import subprocess
import sys
from pathlib import Path

TEST = Path(__file__).parents[1]
SESSION = """
import os, runpy, shutil
from pathlib import Path
import numpy as np
import beam3r
from beam3r.cli import main
from beam3r.demo import study

def command(line):
    try:
        main(line.split())
    except SystemExit as end:
        assert end.code == 0, (line, end.code)

for name in "photon_beams", "proton_beams":  # the whole demo would take too long
    setattr(study, name, lambda beams=getattr(study, name)()[:2]: beams)
command("demo demo")

radius_mm = np.hypot(*np.mgrid[-4:4, -32:32, -32:32][1:] * 2.0)
write_series = runpy.run_path("test/support/dicom_series.py")["write_series"]
geometry = {"origin_mm": (-64, -64, -8), "spacing_mm": (2, 2, 2)}
write_series(Path("ct"), np.where(radius_mm < 50, 0, -1000), **geometry)
signal = np.select([radius_mm < 42, radius_mm < 50], [300, 700], 20)
signal += np.random.default_rng(0).integers(-15, 15, signal.shape)
write_series(Path("mr"), signal, **geometry, Modality="MR", SOPClassUID="1.2.840.10008.5.1.4.1.1.4")
case = Path("cases/\\u9752")
beam3r.save_image(beam3r.load_image("ct"), case / "image/ct.mha")
shutil.copy("demo/photon-plan.json", case / "\\u9752.json")
beam3r.DoseCalculator("ct").write("demo/photon-plan.json", "sum.nii.gz", per_map=case / "dose")

for _ in "new", "replaced":
    command("dose ct demo/photon-plan.json -o dose.dcm --per-map maps --influence matrix.npz")
command("dose cases -o doses")
command("sct mr -o sct.nrrd")
command("report ct dose.dcm -o report.html --plan demo/photon-plan.json --reference sum.nii.gz --title \\u9752")
command("evaluate cases --json scores.json --per-map")
command("run test/cases/proton-ct output")
command("bench test/cases/proton-ct --maps 2 --no-peer --json bench.json")
"""


def test_the_commands_and_the_api_need_nothing_that_only_linux_has(tmp_path):
    (tmp_path / "session.py").write_text(SESSION)
    (tmp_path / "test").symlink_to(TEST)
    command = [sys.executable, "-X", "warn_default_encoding", TEST / "support/without_linux.py", "session.py"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="cp1252")
    assert result.returncode == 0 and not result.stderr, result.stderr
    assert "\\u9752" in result.stdout and "peak memory" not in result.stdout.lower()
