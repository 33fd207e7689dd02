"""Unknown keys of a plan that cannot be ignored, because the dose would not be the one that the author meant."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

OPEN_JAW_MM = 200.0
NOMINAL_MV = 6


class Rule(NamedTuple):
    """`pattern` matches a whole key in lower case, letters only. `harmless` gets its value and the object around it."""

    pattern: str
    harmless: Callable[[Any, dict[str, Any]], bool]
    cause: str


def _leaves(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            pending.extend(item.values() if isinstance(item, dict) else item)
        elif item is not None:
            yield item.strip().lower() if isinstance(item, str) else item


def _holds(owner: Any, key: str) -> bool:
    """Whether the object has the key, itself or in a beam, ray or map below it."""
    if not isinstance(owner, dict):
        return False
    lists = (owner.get(name) for name in ("beams", "control_points", "rays", "beamlets"))
    return key in owner or any(_holds(item, key) for items in lists if isinstance(items, list) for item in items)


def _only(*allowed: object) -> Callable[[Any, dict[str, Any]], bool]:
    return lambda value, _: all(leaf in allowed for leaf in _leaves(value))


def _for_photons_only(*allowed: object) -> Callable[[Any, dict[str, Any]], bool]:
    return lambda value, owner: _only(*allowed)(value, owner) or not _holds(owner, "mlc_left_int_mm")


RULES = [
    Rule("weights?", _only(), "would be ignored here; put 'weight' on each control point or beamlet"),
    Rule("sigmaspot(mm)?|spotsigma(mm)?", _only(), "would be ignored here; put 'sigma_spot_mm' on each beamlet"),
    Rule(
        "(couch|table|tabletop|patientsupport|collimator|beamlimitingdevice)"
        "(angle|rotation|(pitch|roll)(angle)?)s?(deg)?",
        _only(0, 360),
        "only 0 degrees is modelled",
    ),
    Rule(
        ".*(rangeshifter|rangemodulator|ripplefilter|ridgefilter|wedge|bolus|boli$|compensator).*|(numberof)?blocks?",
        _only(0, "", "none", "no", "out"),
        "this accessory is not modelled",
    ),
    Rule(
        "[xy]?jaws?([xy]|left|right)?(positions?)?(mm)?|asym[xy]",
        lambda value, _: all(isinstance(leaf, str) or abs(leaf) >= OPEN_JAW_MM for leaf in _leaves(value)),
        f"only jaws that are open to {OPEN_JAW_MM:g} mm are modelled; shape the field with the leaves",
    ),
    Rule(
        "(beam|total)?(mus?|monitorunits?)|.*meterset(weights?)?|(n|num|number)(of)?(protons|particles)",
        lambda value, owner: value is None or _holds(owner, "weight"),
        "it is not read; give each control point or beamlet a 'weight', in 1e7 photons per cm2 or 1e6 protons",
    ),
    Rule(
        "patientposition",
        _for_photons_only("", "hfs"),
        "gantry angles and leaves are read as for a head-first supine (HFS) patient",
    ),
    Rule(
        "(nominal)?(beam)?energy(mv|mev)?",
        _for_photons_only(NOMINAL_MV, *(f"{NOMINAL_MV}{unit}" for unit in ("", "x", "mv", " mv"))),
        f"only {NOMINAL_MV} MV photons are modelled",
    ),
    Rule(
        "particle(type)?|radiation(mode|type)",
        lambda value, _: not re.search("electron|neutron|helium|carbon|oxygen|^ion", str(value).lower()),
        "only photons and protons are modelled",
    ),
]


def check_extra(key: str, owner: dict[str, Any]) -> None:
    """Raises ValueError, which pydantic gives a JSON path."""
    if (rule := _rule_for(key)) and not rule.harmless(owner[key], owner):
        raise ValueError(f"{key!r:.60} is {owner[key]!r:.40}, but {rule.cause}")


@lru_cache(maxsize=256)
def _rule_for(key: str) -> Rule | None:
    letters = re.sub("[^a-z]", "", key[:100].lower())
    return next((rule for rule in RULES if re.fullmatch(rule.pattern, letters)), None)
