"""Keys for what a plan cannot choose. It may state them at any level, but only with the value that is computed."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam3r.plan.beams import Claim, Particle

JAW_KEYS, ENERGY_KEYS = "jaws jaw_x jaw_y jaw_x_mm jaw_y_mm", "energy nominal_beam_energy"
CLEAR_OF_SPOTS_MM = 200.0
SPELLINGS = {
    "couch_angle": "couch_angle table_angle patient_support_angle",
    "collimator_angle": "collimator_angle beam_limiting_device_angle",
    "patient_position": "patient_position",
}

Test = Callable[[Any, dict[str, Any]], bool]  # of a value and the object around it


class Rule(NamedTuple):
    keys: str
    harmless: Test
    cause: str


def _scalars(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            pending.extend(item.values() if isinstance(item, dict) else item)
        elif item is not None:
            yield item.strip().lower() if isinstance(item, str) else item


def _only(*allowed: object) -> Test:
    return lambda value, _: all(scalar in allowed for scalar in _scalars(value))


def _jaw_positions(value: Any, _: dict[str, Any]) -> bool:
    return all(each == "open" if isinstance(each, str) else abs(each) < math.inf for each in _scalars(value))


def _megavolts(scalar: Any) -> float | None:
    found = re.fullmatch(r"(\d+\.?\d*) ?(x|mv)?", str(scalar))
    return float(found[1]) if found else None


def _weighted(value: Any, owner: dict[str, Any]) -> bool:
    """Whether each control point or beamlet in the object has a weight."""
    entries = [owner]
    for name in "beams", "control_points", "rays", "beamlets":
        lists = (entry[name] if isinstance(entry.get(name), list) else [entry] for entry in entries)
        entries = [item for items in lists for item in items if isinstance(item, dict)]
    return value is None or all("weight" in entry for entry in entries)


_BOTH = [
    Rule("weight weights", _only(), "it would be ignored here; put 'weight' on each control point or beamlet"),
    Rule(
        "range_shifter range_modulator ripple_filter wedge wedges wedge_angle bolus compensator block blocks",
        _only(0, "", "none", "no", "out"),
        "this accessory is not modelled",
    ),
    Rule(
        "MU monitor_units meterset cumulative_meterset_weight number_of_protons",
        _weighted,
        "it is not read; give each control point or beamlet a 'weight', in 1e7 photons per cm2 or 1e6 protons",
    ),
]
_PARTICLE_KEYS = "particle radiation_mode radiation_type"
_RULES: dict[Particle, list[Rule]] = {
    "photon": [
        *_BOTH,
        Rule(_PARTICLE_KEYS, _only("photon", "photons"), "control points are computed as photons"),
        Rule(JAW_KEYS, _jaw_positions, "only jaws that are open are modelled; shape the field with the leaves"),
        Rule(
            ENERGY_KEYS,
            lambda value, _: all(map(_megavolts, _scalars(value))),
            "the machine gives the spectrum; state its nominal energy alone, such as 6 or '6 MV'",
        ),
    ],
    "proton": [
        *_BOTH,
        Rule(_PARTICLE_KEYS, _only("proton", "protons"), "beamlets are computed as protons"),
        Rule(
            f"{SPELLINGS['couch_angle']} {SPELLINGS['collimator_angle']}",
            _only(0, 360),
            "only 0 degrees can be stated for protons: their rays are in the image's coordinates, with every turn made",
        ),
        Rule(
            JAW_KEYS,
            lambda value, _: all(
                each == "open" if isinstance(each, str) else abs(each) >= CLEAR_OF_SPOTS_MM for each in _scalars(value)
            ),
            f"nothing shapes a proton beam: only jaws that are open to {CLEAR_OF_SPOTS_MM:g} mm can be stated",
        ),
        Rule("patient_position", lambda *_: True, ""),  # rays are given in the image's own coordinates
        Rule("sigma_spot_mm", _only(), "it would be ignored here; put 'sigma_spot_mm' on each beamlet"),
    ],
}


def _letters(key: str) -> str:
    """`RangeShifter` is `range_shifter`."""
    return re.sub("[ _-]", "", key.lower())


_BY_KEY = {
    particle: {_letters(key): rule for rule in rules for key in rule.keys.split()} for particle, rules in _RULES.items()
}
_FIELDS = {_letters(key): field for field, keys in SPELLINGS.items() for key in keys.split()}


def respelled(raw: dict[str, Any]) -> dict[str, Any]:
    """An object of a photon plan, with the names of its fields for their other spellings."""
    entry: dict[str, Any] = {}
    for key, value in raw.items():
        if entry.setdefault(field := _FIELDS.get(_letters(key), key), value) is not value and entry[field] != value:
            raise ValueError(f"{field!r} has two values, under two of its names")
    return entry


def claims(extra: dict[str, Any]) -> Iterator[Claim]:
    """What the accepted keys of a photon plan's object leave for the machine to check."""
    for key, value in extra.items():
        keys = rule.keys if (rule := _BY_KEY["photon"].get(_letters(key))) else None
        for scalar in _scalars(value) if keys in (ENERGY_KEYS, JAW_KEYS) else ():
            if keys == ENERGY_KEYS and (megavolts := _megavolts(scalar)):
                yield Claim("nominal_mv", megavolts, _quote(key, value))
            elif scalar != "open":
                yield Claim("jaw_mm", abs(scalar), _quote(key, value))


def _quote(key: str, value: Any) -> str:
    return f"{key!r:.60} is {value!r:.40}"


def fixed_keys(particle: Particle) -> list[str]:
    return [key for rule in _RULES[particle] for key in rule.keys.split()]


def is_fixed(particle: Particle, key: str, owner: dict[str, Any]) -> bool:
    """Whether the key is one of these. Another value than the model's raises ValueError, which gets a JSON path."""
    if (rule := _BY_KEY[particle].get(_letters(key))) and not rule.harmless(owner[key], owner):
        raise ValueError(f"{_quote(key, owner[key])}, but {rule.cause}")
    return rule is not None
