"""Checking the fields of a frozen dataclass as it is built. Each ends up with its plain type, so that it hashes."""

import math
import unicodedata
from numbers import Integral, Real
from typing import Any

import numpy as np

from beam3r.errors import InputError

CONTROLS = {"Cc", "Cs", "Zl", "Zp"}  # with lone surrogates, and line and paragraph separators


def _refusal(field: str, expected: str, value: object) -> InputError:
    return InputError(f"{field}: expected {expected}, got {value!r:.60}")


def _bounds(low: float, high: float) -> str:
    return f" from {low:g} to {high:g}" if math.isfinite(high) else ""


def _is_finite(value: Any) -> bool:
    """NumPy would round the limit to a float32's type, and Python's integers may be too large for a float."""
    return abs(value.item() if isinstance(value, np.generic) else value) < 1e300


def settle_number(owner: Any, field: str, low: float = -math.inf, high: float = math.inf, whole: bool = False) -> None:
    value = getattr(owner, field)
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and _is_finite(value)):
        raise _refusal(field, f"a {'whole' if whole else 'finite'} number{_bounds(low, high)}", value)
    object.__setattr__(owner, field, int(value) if whole else float(value))


def settle_numbers(
    owner: Any, field: str, count: int | None = None, low: float = -math.inf, high: float = math.inf
) -> None:
    value = getattr(owner, field)
    try:
        values = np.asarray(value)
    except ValueError:  # ragged
        values = np.array(None)
    if values.dtype.kind not in "iuf" or values.ndim != 1 or count not in (None, len(values)):
        raise _refusal(field, f"a list of {count} numbers" if count else "a list of numbers", value)
    if not (valid := np.isfinite(values) & (values >= low) & (values <= high)).all():
        index = int(valid.argmin())
        raise _refusal(f"{field}[{index}]", f"a finite number{_bounds(low, high)}", values[index].item())
    object.__setattr__(owner, field, tuple(values.astype(float).tolist()))


def require_rising(owner: Any, field: str, least: int) -> None:
    values = getattr(owner, field)
    if len(values) < least or (np.diff(values) <= 0).any():
        raise _refusal(field, f"{least} or more numbers in rising order", values)


def require_flag(owner: Any, field: str) -> None:
    if not isinstance(value := getattr(owner, field), bool):
        raise _refusal(field, "true or false", value)


def require_name(owner: Any, field: str) -> None:
    value = getattr(owner, field)
    if not (isinstance(value, str) and 0 < len(value) <= 255 and CONTROLS.isdisjoint(map(unicodedata.category, value))):
        raise _refusal(field, "one line of 1 to 255 characters, without control characters", value)


def with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    """JSON's lists as the tuples that frozen dataclasses hold."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
