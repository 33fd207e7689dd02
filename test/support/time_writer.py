"""CPU time and size of one map with the stack writer, and with general compressors over the whole grid."""

import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from isal import isal_zlib

from beam3r.geometry.grid import Grid, Patch
from beam3r.io.doses import StackWriter
from beam3r.io.runs import Runs

MAPS = 30
CASES = {  # grid, box, and the beam's half width and half height, in voxels
    "proton": ((110, 450, 450), (25, 250, 250), 32, 12.5),
    "photon": ((150, 250, 250), (100, 180, 180), 50, 50),
}


def diagonal_beam(box_zyx, half_width, half_height):
    z, y, x = np.indices(box_zyx, sparse=True)
    radius2 = ((x - y) / half_width) ** 2 + ((z - box_zyx[0] / 2) / half_height) ** 2
    dose = 1e-3 * np.exp(-6 * radius2) * (radius2 < 1) * (1 + 0.3 * np.sin(x / 17) + 0.1 * np.cos(y / 9))
    return Patch((20, 30, 30), dose.astype(np.float32))


def report(label, started, size, maps=1):
    print(f"  {label:<16}{1000 * (time.process_time() - started) / maps:7.1f} ms{size / maps / 1e6:7.2f} MB")


def main():
    for name, (shape_zyx, *beam) in CASES.items():
        grid, patch = Grid(shape_zyx, (1.0, 1.0, 1.0)), diagonal_beam(*beam)
        print(f"{name}: {np.count_nonzero(patch.values_zyx):,} voxels with dose")
        patches = [Patch(patch.start_zyx, patch.values_zyx.copy()) for _ in range(MAPS)]  # so none is in cache
        with tempfile.TemporaryDirectory() as folder:
            path, started = Path(folder, "stack.mha"), time.process_time()
            with StackWriter(path, grid, MAPS) as writer:
                for each in patches:
                    writer.append(Runs.of(each, grid))
            report("stack writer", started, path.stat().st_size, MAPS)
        whole = patch.expand(grid).tobytes()
        for label, library in ("ISA-L, level 1", isal_zlib), ("zlib, level 1", zlib):
            report(label, time.process_time(), len(library.compress(whole, 1)))


if __name__ == "__main__":
    main()
