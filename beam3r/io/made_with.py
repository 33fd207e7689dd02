"""What made an output: its machine, field, weights and device, as the fields of a header."""

from collections.abc import Mapping
from importlib.metadata import version

KEYS = "machine", "field", "weights", "generator", "device", "version"
PREFIX = "BEAM3R_"
LONGEST_VALUE = 400


def joined(of_image: Mapping[str, str], of_engine: Mapping[str, str]) -> dict[str, str]:
    """A dose on a synthetic CT names its generator too."""
    return {key: value for key, value in of_image.items() if key == "generator"} | dict(of_engine)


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
