"""The shipped machines, and any machine as the plain settings that files hold."""

import dataclasses
import json
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, overload

from beam3r.errors import InputError
from beam3r.machine.linac import Linac
from beam3r.machine.nozzle import Nozzle
from beam3r.paths import RESOURCES
from beam3r.plan.beams import Beam, Particle

Machine = Linac | Nozzle

KINDS: dict[str, type[Machine]] = {"photon": Linac, "proton": Nozzle}


def settings_of(machine: Machine) -> dict[str, Any]:
    return {"particle": machine.particle, **dataclasses.asdict(machine)}


def machine_from(settings: Mapping[str, Any]) -> Machine:
    """The inverse of `settings_of`. Other keys are the caller's to judge."""
    kind = KINDS[settings["particle"]]
    keys = [field.name for field in dataclasses.fields(kind)]
    if missing := [key for key in keys if key not in settings]:
        raise InputError(f"{missing[0]}: missing; give it, or inherit it from a base")
    return kind(**{key: settings[key] for key in keys})


@cache
def shipped_machines() -> dict[str, Machine]:
    paths = sorted((RESOURCES / "machines").glob("*.json"))
    return {path.stem: machine_from(json.loads(path.read_bytes()) | {"name": path.stem}) for path in paths}


@overload
def challenge_machine(particle: Literal["photon"]) -> Linac: ...
@overload
def challenge_machine(particle: Literal["proton"]) -> Nozzle: ...
@overload
def challenge_machine(particle: Particle) -> Machine: ...
def challenge_machine(particle: Particle) -> Machine:
    return shipped_machines()[f"doserad2026-{particle}"]


def vacuum_machine(particle: Particle) -> Machine:
    """The challenge's machine without its air, which is the only one that releases before 0.3 knew."""
    return dataclasses.replace(challenge_machine(particle), upstream_air=False)


def differing_keys(first: Machine, second: Machine) -> list[str]:
    """The settings that give another dose."""
    others = settings_of(second)
    return [key for key, value in settings_of(first).items() if key != "name" and value != others.get(key)]


def title(machine: Machine) -> str:
    """Its name, which must not pass for a shipped machine's if a setting differs."""
    return machine.name + " (changed)" * (shipped_machines().get(machine.name, machine) != machine)


def require_particle(machine: Machine, particle: Particle) -> None:
    if machine.particle != particle:
        raise InputError(f"machine: {machine.name} is a {machine.particle} machine, and cannot deliver {particle}s")


def check_beam(machine: Machine, beam: Beam) -> None:
    require_particle(machine, beam.particle)
    machine.check(beam)  # type: ignore[arg-type]
