"""The files that make up an image, which no output may replace."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from beam3r.errors import InputError
from beam3r.io import dicom, metaimage, nrrd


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
            elif path.suffix.lower() == ".nrrd" and (name := nrrd.read_header(path).get("data file")):
                yield path.parent / name


def _is_part_of_study(path: Path) -> bool:
    """Any DICOM file but a dose, since a second run may replace the one that the first put beside the slices."""
    from pydicom.uid import RTDoseStorage

    try:
        return path.is_file() and dicom.kind_of(path) not in (None, RTDoseStorage)
    except (InputError, OSError):
        return True
