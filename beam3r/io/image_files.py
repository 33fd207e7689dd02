"""The files that make up an image, which no output may replace."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from beam3r.errors import InputError
from beam3r.io import dicom, metaimage


def image_files(*images: Path | None) -> Iterator[Path]:
    """Each path and the files behind it. What is wrong with an image is left for its reader to say."""
    for path in filter(None, images):
        yield path
        with suppress(InputError, OSError):
            if path.is_dir():
                yield from filter(_is_part_of_study, path.iterdir())
            elif path.suffix.lower() in (".mha", ".mhd"):
                if (name := metaimage.read_header(path)[0]["ElementDataFile"]).upper() != "LOCAL":
                    yield path.parent / name
            elif path.suffix.lower() == ".nrrd":
                yield from _nrrd_data_files(path)


def _is_part_of_study(path: Path) -> bool:
    """Any DICOM file but a dose, since a second run may replace the one that the first put beside the slices."""
    from pydicom.uid import RTDoseStorage

    try:
        return path.is_file() and dicom.kind_of(path) not in (None, RTDoseStorage)
    except (InputError, OSError):
        return True


def _nrrd_data_files(path: Path) -> Iterator[Path]:
    with path.open("rb") as file:
        header = file.read(metaimage.MAX_HEADER_BYTES).decode(errors="surrogateescape").replace("\r", "")
    if found := re.search(r"^data ?file: *(.+)", header.partition("\n\n")[0], re.I | re.M | re.S):
        if numbered := re.match(r"(\S*)%\d*d(\S*) ", found[1]):
            pattern = path.parent / f"{numbered[1]}*{numbered[2]}"
            yield from pattern.parent.glob(pattern.name)
        else:  # one name, or LIST and then a name on each line
            yield from (path.parent / line.strip() for line in found[1].splitlines())
