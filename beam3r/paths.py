"""Where the shipped tables and weights lie: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

RESOURCES = _DATA / "resources"
SHIPPED_WEIGHTS = _DATA / "model_weights"
