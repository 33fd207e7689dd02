"""Keys for what the model fixes. A plan may state them at any level, but only with the value that is computed."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam3r.plan.beams import Particle

OPEN_JAW_MM = 200.0
NOMINAL_MV = 6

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


def _jaws_open(value: Any, _: dict[str, Any]) -> bool:
    return all(each == "open" if isinstance(each, str) else abs(each) >= OPEN_JAW_MM for each in _scalars(value))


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
        "couch_angle table_angle patient_support_angle collimator_angle beam_limiting_device_angle",
        _only(0, 360),
        "only 0 degrees is modelled",
    ),
    Rule(
        "range_shifter range_modulator ripple_filter wedge wedges wedge_angle bolus compensator block blocks",
        _only(0, "", "none", "no", "out"),
        "this accessory is not modelled",
    ),
    Rule(
        "jaws jaw_x jaw_y jaw_x_mm jaw_y_mm",
        _jaws_open,
        f"only jaws that are open to {OPEN_JAW_MM:g} mm are modelled; shape the field with the leaves",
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
        Rule("patient_position", _only("", "hfs"), "angles and leaves are read as for head-first supine (HFS)"),
        Rule(
            "energy nominal_beam_energy",
            _only(NOMINAL_MV, *(f"{NOMINAL_MV}{unit}" for unit in ("", "x", "mv", " mv"))),
            f"only {NOMINAL_MV} MV photons are modelled",
        ),
    ],
    "proton": [
        *_BOTH,
        Rule(_PARTICLE_KEYS, _only("proton", "protons"), "beamlets are computed as protons"),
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


def fixed_keys(particle: Particle) -> list[str]:
    return [key for rule in _RULES[particle] for key in rule.keys.split()]


def is_fixed(particle: Particle, key: str, owner: dict[str, Any]) -> bool:
    """Whether the key is one of these. Another value than the model's raises ValueError, which gets a JSON path."""
    if (rule := _BY_KEY[particle].get(_letters(key))) and not rule.harmless(owner[key], owner):
        raise ValueError(f"{key!r:.60} is {owner[key]!r:.40}, but {rule.cause}")
    return rule is not None
