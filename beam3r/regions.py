"""Names of the anatomical regions that can have a generator of their own."""

from beam3r.errors import InputError

REGIONS = {"thorax": "thorax", "thoracic": "thorax", "abdomen": "abdomen", "abdominal": "abdomen"}


def region_named(name: str | None) -> str | None:
    if name is not None and name.lower() not in REGIONS:
        raise InputError(f"region: expected thorax or abdomen, got {name!r}")
    return None if name is None else REGIONS[name.lower()]
