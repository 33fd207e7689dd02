"""JSON files: reading them within limits, and validating them with messages that give the path of a fault."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, ValidationInfo, model_validator

from beam3r.errors import InputError
from beam3r.io import dicom
from beam3r.io.files import require_file

MAX_JSON_BYTES = 64 * 2**20
MAX_MAPS = 100_000
MAX_JSON_CONTAINERS = 20 * MAX_MAPS  # a map with its own image, beam, ray and output has ten

# Strict, because lax mode would read `true` as 1.
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
type Items[T] = Annotated[list[T], Field(fail_fast=True)]


class Entry(BaseModel):
    """A JSON object whose keys are its fields. Any other is refused, since its author meant something by it."""

    notes: Any = Field(default=None, exclude=True)

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def accepts_extra(cls, key: str, raw: dict[str, Any]) -> bool:
        """For subclasses that know keys which are not fields."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, raw: Any, info: ValidationInfo) -> Any:
        lenient = info.context and info.context["lenient"]
        for key in sorted(raw.keys() - cls.model_fields.keys()) if isinstance(raw, dict) else ():
            if not cls.accepts_extra(key, raw) and not lenient:
                raise ValueError(unknown_key(key, cls.known_keys()))
        return raw


def unknown_key(key: str, known_keys: list[str]) -> str:
    known = {name.lower(): name for name in known_keys}
    (nearest,) = difflib.get_close_matches(key[:100].lower(), known, n=1, cutoff=0)
    return f"unknown key {key!r:.60}; the nearest known here is {known[nearest]!r}, and remarks go in 'notes'"


def load_json(path: Path) -> Any:
    require_file(path)
    if kind := dicom.kind_of(path):
        raise InputError(f"expected JSON, got a DICOM {kind.name.removesuffix(' Storage')} file")
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise InputError(f"the file has {size:,} bytes; the limit for JSON is {MAX_JSON_BYTES >> 20} MiB")
    data = path.read_bytes()
    if data.count(b"{") + data.count(b"[") > MAX_JSON_CONTAINERS:  # a file of tiny ones would take gigabytes
        raise InputError(f"the file has more objects and lists than a plan at the limit of {MAX_MAPS:,} maps needs")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from error


def validate[T](adapter: TypeAdapter[T], raw: Any, *, lenient: bool = False) -> T:
    """The parsed document, or the first fault with its JSON path. `lenient` passes over unknown keys."""
    try:
        return adapter.validate_python(raw, context={"lenient": lenient})
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        location = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        cause = {"missing": "missing", "model_type": "expected an object"}.get(fault["type"], fault["msg"])
        cause = cause.removeprefix("Value error, ").replace("Input should be", "expected")
        if fault["type"] != "missing" and not isinstance(fault["input"], dict | list):
            cause += f", got {json.dumps(fault['input']):.40}"
        raise InputError(f"{location.lstrip('.') or 'top level'}: {cause}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise InputError(f"the key {key!r:.40} has two values in one object")
    return result
