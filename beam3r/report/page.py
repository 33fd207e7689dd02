"""The page itself: its template, style, scripts and content in one file."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from itertools import chain
from pathlib import Path
from string import Template

from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io.files import Staging, writing
from beam3r.io.image_files import image_files
from beam3r.io.label_maps import label_map_files
from beam3r.plan.beams import PlannedBeam
from beam3r.report.content import content
from beam3r.report.study import DEFAULT_TITLE, Study

# Joined into one module, in this order.
SCRIPTS = ("common.js", "volume.js", "overlays.js", "chart.js", "planes.js", "beams.js", "structures.js", "main.js")


def write_report(
    path: Path,
    image: Image,
    dose: Image,
    *,
    plan: Sequence[PlannedBeam] | None = None,
    labels: Image | None = None,
    names: Mapping[int, str] | None = None,
    reference: Image | None = None,
    title: str = DEFAULT_TITLE,
) -> None:
    """Write a page about a dose in Gy on a CT or an MR. `write_page` also takes a prescription and gamma criteria."""
    write_page(path, Study(image, dose, plan, labels, names, reference, title))


def write_page(path: Path | str, study: Study) -> None:
    """An older page is replaced only by a complete one."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: a report's name must end in .html")
    with Staging(chain(image_files(*study.files.values()), label_map_files(study.files.get("labels")))) as staging:
        reserved = staging.add(path)
        text = _render(study)
        with writing(reserved):
            reserved.write_bytes(text.encode(errors="replace"))  # a title from the shell need not be UTF-8


def _render(study: Study) -> str:
    style, script = _asset("style.css"), "\n".join(map(_asset, SCRIPTS))
    # Without "<", no name can end the element that holds the content. The scripts insert names as text only.
    data = json.dumps(content(study), separators=(",", ":"), allow_nan=False, default=float).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}",
        title=html.escape(study.title),
        version=version("beam3r"),
        style=style,
        script=script,
        content=data,
    )


def _asset(name: str) -> str:
    return (files("beam3r.report") / "assets" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
