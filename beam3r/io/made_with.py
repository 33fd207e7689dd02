"""What made an output: its machine, field, weights and device, as the fields of a header."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version

from beam3r.geometry.frames import HEAD_FIRST_SUPINE
from beam3r.geometry.grid import Image
from beam3r.plan.beams import Beam, ControlPoint

KEYS = "machine", "field", "position", "weights", "generator", "device", "version"
PREFIX = "BEAM3R_"
LONGEST_VALUE = 400


def joined(ct: Image, of_engine: Mapping[str, str], beams: Iterable[Beam]) -> dict[str, str]:
    """A dose names the generator of a synthetic CT too, and the patient's position unless that is HFS throughout."""
    stated = {key: value for key, value in ct.made_with.items() if key == "generator"} | dict(of_engine)
    scanned = ct.patient_position
    planned = {beam.patient_position if isinstance(beam, ControlPoint) else None for beam in beams}
    used = " and ".join(sorted({position or scanned or HEAD_FIRST_SUPINE for position in planned}))
    if (position := used if scanned in (None, used) else f"{used}, scanned {scanned}") != HEAD_FIRST_SUPINE:
        stated["position"] = position
    return stated


def as_fields(made_with: Mapping[str, str]) -> dict[str, str]:
    """Each value becomes one line of ASCII, so that a machine's name cannot pass for another field."""
    stated = {"version": version("beam3r"), **made_with} if made_with else {}
    return {_field(key): _plain(stated[key]) for key in KEYS if key in stated}


def from_fields(fields: Mapping[str, str]) -> dict[str, str]:
    """Nothing else of a header is kept, since it may name a patient."""
    return {key: _plain(fields[_field(key)].strip()) for key in KEYS if _field(key) in fields}


def as_text(made_with: Mapping[str, str]) -> str:
    """For formats that have a comment in place of fields."""
    return "".join(f"{field}={value}\r\n" for field, value in as_fields(made_with).items())


def from_text(text: str) -> dict[str, str]:
    return from_fields({field: value for field, _, value in (line.partition("=") for line in text.splitlines())})


def in_brief(made_with: Mapping[str, str]) -> str:
    """For a short field that viewers show: the names alone."""
    names = (
        made_with[key].partition(": ")[0] for key in ("machine", "field", "weights", "generator") if key in made_with
    )
    return _plain("; ".join(names))


def for_log(made_with: Mapping[str, str]) -> str:
    """The machine's description holds its field."""
    return "; ".join(f"{key} {made_with[key]}" for key in KEYS if key in made_with and key != "field")


def _field(key: str) -> str:
    return PREFIX + key.capitalize()


def _plain(text: str) -> str:
    return "".join(letter if " " <= letter <= "~" and letter != "\\" else "?" for letter in text[:LONGEST_VALUE])
