"""Geant4's data for every HU, which the driver writes once into its installation. Lengths are at unit density."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from beam3r.geometry.grid import Grid, Image
from beam3r.io.files import Staging
from beam3r.physics.tissue import tissues
from beam3r.physics.view import EVERY_HU
from beam3r.simulation.geant4 import build_driver, driver_digest, driver_environment, write_geometry


@cache
def tables(prefix: Path) -> dict[str, np.ndarray]:
    """Once this file exists, the rest of the installation is not needed."""
    if not (path := prefix / f"beam3r-tables-{driver_digest()}.npz").exists():
        made = _from_driver(prefix)
        with Staging() as staging, staging.add(path).open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **made)
    return dict(np.load(path))


def _from_driver(prefix: Path) -> dict[str, np.ndarray]:
    ramp = Image(Grid((1, 1, len(EVERY_HU)), (1.0, 1.0, 1.0)), EVERY_HU[None, None])
    with tempfile.TemporaryDirectory() as folder:
        _, tissue = write_geometry(ramp, Path(folder))
        command = [str(build_driver(prefix)), folder, "photon", "tables", *"01000"]
        done = subprocess.run(command, env=driver_environment(prefix), capture_output=True, check=False)
        if done.returncode:
            raise ChildProcessError(f"Geant4 stopped: {done.stderr[-2000:].decode(errors='replace')}")
        lines = [np.array(line.split(), np.float32) for line in Path(folder, "tables.txt").read_text().splitlines()]
    attenuation, medium_of, bremsstrahlung, *media = lines
    constants, by_energy, collisions, energy_at = (np.array(media[start::4]) for start in range(4))
    return {
        # Per mm in each bin: Compton, then with photoelectric, then with pair. Air follows the compositions.
        "attenuation": attenuation.reshape(len(tissues().mass_fractions) + 1, -1, 3),
        "medium_by_hu": medium_of[tissue.ravel()].astype(np.int32),
        "bremsstrahlung": bremsstrahlung[1:],
        # The rest have a row for each medium's electrons, and then one for its positrons.
        "constants": np.c_[constants, energy_at[:, 0]],  # knock-on cut, radiation lengths, Highland's, range's scale
        "by_energy": by_energy[:, 1:],
        "collisions": collisions[:, 1:],
        "energy_at": energy_at[:, 1:],
    }
