"""Where a job's inputs and outputs lie. Indices count from 0, as in the metadata; socket names count from 1."""

from pathlib import Path
from typing import get_args

from beam3r.errors import InputError
from beam3r.io.images import FORMATS
from beam3r.plan.beams import Particle

SOCKET_COUNT = 10


def metadata_path(input_dir: Path, particle: Particle) -> Path:
    return input_dir / f"stacked-{particle}-beam-level-metadata.json"


def image_folder(input_dir: Path, index: int, modality: str = "ct") -> Path:
    return input_dir / "images" / f"radiation-dose-calculation-source-{modality}-image-{index + 1}"


def stack_path(output_dir: Path, index: int) -> Path:
    return output_dir / "images" / f"stacked-radiation-dose-map-{index + 1}" / "output.mha"


def sum_path(output_dir: Path, image_index: int) -> Path:
    return output_dir / "summed-dose" / f"image-{image_index + 1}.mha"


def detect_particle(input_dir: Path) -> Particle:
    if not input_dir.is_dir():
        raise InputError(f"{input_dir}: no such input folder")
    paths = {particle: metadata_path(input_dir, particle) for particle in get_args(Particle)}
    present = [particle for particle, path in paths.items() if path.exists()]
    if len(present) != 1:
        names = " and ".join(path.name for path in paths.values())
        raise InputError(f"{input_dir}: expected one of {names}, found {'both' if present else 'neither'}")
    return present[0]


def find_image(input_dir: Path, index: int) -> Path:
    """The one image of a socket. The platform gives it a random name."""
    folder = image_folder(input_dir, index)
    if not folder.is_dir():
        if (mr_folder := image_folder(input_dir, index, "mri")).is_dir():
            raise InputError(f"{mr_folder}: MR input is not supported yet; only the CT tasks are")
        raise InputError(f"{folder}: no such folder, but the metadata has image_file_idx {index}")
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    images = [path for path in visible if path.name.lower().endswith(tuple(FORMATS))]
    if len(images) != 1:
        raise InputError(f"{folder}: expected one image, found {len(images)}")
    return images[0]
