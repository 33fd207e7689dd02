"""beam3r simulate"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log, progress
from beam3r.cli.options import ParticleName
from beam3r.errors import InputError


class TransportName(StrEnum):
    GEANT4 = "geant4"
    CONDENSED = "condensed"


class FieldsName(StrEnum):
    SMALL = "small"
    MIXED = "mixed"
    LARGE = "large"


def simulate(
    labels: Annotated[Path, typer.Argument(metavar="LABELS", help="Folder of cases, made or added to.")],
    cts: Annotated[
        list[Path] | None, typer.Argument(metavar="[CT]...", help="CT files, or folders of them, to draw cases from.")
    ] = None,
    *,
    geant4: Annotated[Path, typer.Option(metavar="DIR", help="Prefix of a Geant4 installation.")],
    histories: Annotated[float, typer.Option(min=2, max=1e9, help="Primaries for each map.")],
    particle: Annotated[ParticleName | None, typer.Option(help="Particle of the cases to draw.")] = None,
    transport: Annotated[TransportName, typer.Option(help="What moves charged particles.")] = TransportName.GEANT4,
    variants: Annotated[int, typer.Option(min=1, help="Cases for each CT.")] = 1,
    phantoms: Annotated[int, typer.Option(min=0, help="Water and slab cases, in turn.")] = 0,
    maps: Annotated[int, typer.Option(min=1, help="Beams in each case.")] = 10,
    alter: Annotated[bool, typer.Option(help="Warp each CT and vary its tissues, as training wants.")] = True,
    fields: Annotated[
        FieldsName, typer.Option(help="Apertures: small, up to 5 cm; large, 10 to 20 cm; or mixed.")
    ] = FieldsName.MIXED,
    noise: Annotated[bool, typer.Option(help="Also write noise/, as a reference wants.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the cases and of the transport.")] = 0,
) -> None:
    """Make Monte Carlo labels in the data set's layout. Run it again to resume.

    Without CTs or phantoms, it simulates the plans of the cases that LABELS already holds.

    \b
    Examples:
      beam3r simulate labels cts --geant4 g4 --particle proton --histories 1e5 --variants 4 --phantoms 2
      beam3r simulate my-cases --geant4 g4 --histories 2e7 --noise
    """
    from beam3r.io.plans import read_plan
    from beam3r.simulation.geant4 import build_driver
    from beam3r.simulation.labels import Drawing, Simulation, draw_case, find_cts, simulate_case

    simulation = Simulation(geant4, transport.value, int(histories), noise, seed)
    files = find_cts(cts or [])
    build_driver(geant4.resolve())
    if not files and not phantoms:
        cases = [path.parent for path in sorted(labels.glob("*/*.json")) if path.stem == path.parent.name]
        if not cases:
            raise InputError(f"{labels}: no case (NAME/NAME.json) here; give CTs or --phantoms to draw some")
        with progress(sum(len(read_plan(case / f"{case.name}.json")) for case in cases)) as advance:
            for case in cases:
                simulate_case(case, simulation, advance)
    elif particle is None:
        raise InputError("--particle: say whether to draw photon or proton cases")
    else:
        wanted: list[tuple[int, Path | None]] = [(variant, None) for variant in range(phantoms)]
        wanted += [(variant, path) for path in files for variant in range(variants)]
        with progress(len(wanted) * maps) as advance:
            for variant, path in sorted(wanted, key=lambda pair: pair[0]):  # a run cut short still has every patient
                case = draw_case(labels, path, variant, Drawing(particle.value, maps, alter, fields.value, seed))
                simulate_case(case, simulation, advance)
    log.info("%s: every map is simulated", labels)
