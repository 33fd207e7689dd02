"""Build and run the C++ driver: the dose of a beam in a CT, by Monte Carlo."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import stats

from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.machine import Linac, Machine
from beam3r.physics.spectrum import GY_PER_MEV_PER_GRAM
from beam3r.physics.tissue import tissues
from beam3r.plan.beams import Beam
from beam3r.simulation.sources import nominal_histories, primaries

Transport = Literal["geant4", "condensed"]
Simulate = Callable[[Beam, int, np.random.Generator], np.ndarray]

DRIVER = Path(__file__).resolve().parent / "driver"
DENSITY_STEP_G_CM3 = 0.005  # the challenge's 0.001 only makes start-up slower
ROWS_PER_WRITE = 2**16
DATA_SETS = {
    "G4LEDATA": "EMLOW",
    "G4ENSDFSTATEDATA": "ENSDFSTATE",
    "G4PARTICLEXSDATA": "PARTICLEXS",
    "G4LEVELGAMMADATA": "PhotonEvaporation",
    "G4SAIDXSDATA": "SAIDDATA",
    "G4NEUTRONHPDATA": "NDL",
    "G4RADIOACTIVEDATA": "RadioactiveDecay",
}


def driver_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(DRIVER.iterdir()))).hexdigest()[:12]


def build_driver(prefix: Path) -> Path:
    """Compile the driver into the Geant4 installation, once for each version of its source."""
    config = prefix / "bin/geant4-config"
    if not config.is_file():
        raise InputError(f"{prefix}: no Geant4 installation here (bin/geant4-config is missing)")
    program = prefix / f"bin/beam3r-voxel-dose-{driver_digest()}"
    if not program.exists():
        libraries = subprocess.check_output([config, "--libs-without-gui"], text=True).split()
        flags = [f"-I{prefix}/include/Geant4", f"-I{prefix}/include", f"-Wl,-rpath,{prefix}/lib", *libraries]
        with tempfile.TemporaryDirectory(dir=program.parent) as folder:
            built = Path(folder) / "program"
            compiler = ["g++", "-O3", "-march=native", "-fno-math-errno", "-std=c++17"]
            subprocess.run([*compiler, DRIVER / "voxel_dose.cc", "-o", built, *flags], check=True)
            built.replace(program)
    return program


def driver_environment(prefix: Path) -> dict[str, str]:
    data = {key: str(next(prefix.glob(f"share/Geant4/data/{stem}*"))) for key, stem in DATA_SETS.items()}
    return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ, **data}  # large pages, for random access


def write_geometry(ct: Image, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Write the driver's input files, and return each voxel's simulated density and the index of its tissue."""
    table = tissues()
    density = table.density_g_cm3(ct.values_zyx).ravel()
    key = table.composition(density) * 1000 + np.rint(density / DENSITY_STEP_G_CM3).astype(int)
    counts = np.bincount(key)
    used = np.flatnonzero(counts)
    densities = np.bincount(key, density)[used] / counts[used]  # exact for uniform phantoms
    index = np.searchsorted(used, key)
    with (folder / "geometry.txt").open("w") as out:
        print(*ct.grid.shape_zyx[::-1], *ct.grid.spacing_xyz_mm, len(table.mass_fractions), file=out)
        for nominal, excitation, parts in zip(
            table.nominal_density_g_cm3, table.mean_excitation_ev, table.mass_fractions, strict=True
        ):
            print(nominal, excitation, len(parts), *(f"{z} {share}" for z, share in parts.items()), file=out)
        print(len(used), *(f"{k // 1000} {rho}" for k, rho in zip(used, densities, strict=True)), file=out)
    index.astype("u2").tofile(folder / "tissue.u16")
    return densities[index].reshape(ct.grid.shape_zyx), index.reshape(ct.grid.shape_zyx)


def _machine_arguments(machine: Machine) -> tuple[float, ...]:
    """In the order of the driver's usage line."""
    if isinstance(machine, Linac):
        return machine.field_z_tesla, int(machine.upstream_air), machine.air_before_source_mm, 0, 0
    return 0, int(machine.upstream_air), 0, machine.air_scatter_share, machine.upstream_wet_mm


@contextmanager
def monte_carlo(ct: Image, machine: Machine, transport: Transport, prefix: Path) -> Iterator[Simulate]:
    """Yield a function of a beam, a number of histories and a generator: dose to medium in the challenge's units.

    The CT must be stored along the LPS axes.
    """
    prefix = prefix.resolve()
    program = build_driver(prefix)
    centre_mm = ct.grid.to_mm((np.array(ct.grid.shape_zyx[::-1]) - 1) / 2).astype(np.float32)
    with tempfile.TemporaryDirectory() as name, (Path(name) / "log").open("w") as log:
        folder = Path(name)
        grams = write_geometry(ct, folder)[0] * np.prod(ct.grid.spacing_xyz_mm) / 1000
        gy_per_mev = (GY_PER_MEV_PER_GRAM / grams).astype(np.float32)
        process = subprocess.Popen(
            [program, folder, machine.particle, transport, *map(str, _machine_arguments(machine))],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.PIPE,
            env=driver_environment(prefix),
        )

        def simulate(beam: Beam, histories: int, rng: np.random.Generator) -> np.ndarray:
            assert process.stdin and process.stderr
            if nominal_histories(beam, machine) == 0:
                return np.zeros_like(gy_per_mev)
            sobol = stats.qmc.Sobol(3, seed=rng)
            with suppress(BrokenPipeError):  # a driver that has died is reported below, with its own words
                process.stdin.write(np.array([histories, rng.integers(2**62)], np.int64).tobytes())
                for start in range(0, histories, ROWS_PER_WRITE):
                    uniform = sobol.random(ROWS_PER_WRITE)[: histories - start]
                    # In this order, voxels stay in the cache.
                    neighbours = np.argsort((uniform[:, 0] * 2**16).astype(np.uint16), kind="stable")
                    rows = primaries(beam, machine, uniform.take(neighbours, axis=0))
                    rows[:, :3] -= centre_mm
                    process.stdin.write(rows.tobytes())
                process.stdin.flush()
            complaints: list[bytes] = []
            while (line := process.stderr.readline()) != b"done\n":
                if not line:
                    raise ChildProcessError(f"Geant4 stopped: {b''.join(complaints[-20:]).decode(errors='replace')}")
                complaints.append(line)
            deposit_mev = np.fromfile(folder / "deposit.f32", np.float32).reshape(grams.shape)
            return deposit_mev * gy_per_mev * np.float32(nominal_histories(beam, machine) / histories)

        with process:
            try:
                yield simulate
            finally:
                process.kill()
