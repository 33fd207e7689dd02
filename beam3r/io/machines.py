"""Machine files: JSON with a machine's settings, or with a base and the settings that differ from it."""

import json
from pathlib import Path
from typing import Any

from beam3r.errors import InputError
from beam3r.io.files import Staging, naming, writing
from beam3r.io.schema import load_json, unknown_key
from beam3r.machine import Machine, challenge_machine
from beam3r.machine.catalogue import KINDS, machine_from, settings_of, shipped_machines

FORMAT_VERSION = 1
FILE_KEYS = "format_version", "base", "notes"

MachineSource = Machine | Path | str


def load_machine(source: MachineSource) -> Machine:
    """A shipped machine by its name, or the machine of a file."""
    if isinstance(source, Machine):
        return source
    if not isinstance(source, Path | str):
        raise InputError(f"machine: expected a name, a path or a machine, got {type(source).__name__}")
    if source in (shipped := shipped_machines()):
        return shipped[str(source)]
    if not (path := Path(source)).exists():
        raise InputError(f"{source}: no such machine file, and the shipped machines are {', '.join(shipped)}")
    with naming(path):
        stored = load_json(path)
        if not isinstance(stored, dict):
            raise InputError("expected a JSON object with a machine's settings")
        name = "".join(letter if letter.isprintable() else "?" for letter in path.stem)
        settings = _inherited(stored) | {"name": name} | stored
        _check_keys(settings)
        return machine_from(settings)


def machine_file(source: MachineSource | None) -> Path | None:
    """The file that `load_machine` reads, if any, as a path that holds in another working folder too."""
    return Path(source).absolute() if isinstance(source, Path | str) and source not in shipped_machines() else None


def as_json(machine: Machine) -> str:
    """Every setting, so that the file means the same whatever becomes of a base."""
    settings = {"format_version": FORMAT_VERSION, **settings_of(machine)}
    return "{\n" + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in settings.items()) + "\n}\n"


def write_machine(path: Path, machine: Machine) -> None:
    with Staging() as staging, writing(path):
        staging.add(path).write_bytes(as_json(machine).encode())


def _inherited(stored: dict[str, Any]) -> dict[str, Any]:
    if "base" not in stored:
        return {}
    if (base := stored["base"]) not in list(shipped := shipped_machines()):
        raise InputError(f"base: expected one of {', '.join(shipped)}, got {base!r:.60}")
    if stored.get("particle", particle := shipped[base].particle) != particle:
        raise InputError(f"particle: {base} is a {particle} machine, got {stored['particle']!r:.40}")
    return {"format_version": FORMAT_VERSION, **settings_of(shipped[base])}


def _check_keys(settings: dict[str, Any]) -> None:
    if "format_version" not in settings:
        raise InputError(f'format_version: missing; a machine file has "format_version": {FORMAT_VERSION}, or a base')
    if (version := settings["format_version"]) != FORMAT_VERSION or isinstance(version, bool):
        raise InputError(f"format_version: this release reads version {FORMAT_VERSION}, got {version!r:.40}")
    if (particle := settings.get("particle")) not in list(KINDS):
        raise InputError(f"particle: expected photon or proton, got {particle!r:.40}")
    known = [*FILE_KEYS, *settings_of(challenge_machine(particle))]
    for key in settings:
        if key not in known:
            raise InputError(f"{particle} machine: {unknown_key(key, known)}")
