"""Where a job's inputs and outputs lie. Indices count from 0, as in the metadata; socket names count from 1."""

from pathlib import Path
from typing import Literal, get_args

from beam3r.errors import InputError
from beam3r.io.images import FORMATS
from beam3r.plan.beams import Particle

SOCKET_COUNT = 10
Modality = Literal["ct", "mri"]


def metadata_path(input_dir: Path, particle: Particle) -> Path:
    return input_dir / f"stacked-{particle}-beam-level-metadata.json"


def image_folder(input_dir: Path, index: int, modality: Modality = "ct") -> Path:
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


def find_image(input_dir: Path, index: int) -> tuple[Path, Modality]:
    """The one image of a socket. The platform gives it a random name."""
    present = [modality for modality in get_args(Modality) if image_folder(input_dir, index, modality).is_dir()]
    if not present:
        cause = f"no such folder, nor one for mri, but the metadata has image_file_idx {index}"
        raise InputError(f"{image_folder(input_dir, index)}: {cause}")
    folder = image_folder(input_dir, index, present[0])
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    images = [path for path in visible if path.name.lower().endswith(tuple(FORMATS))]
    if len(images) != 1:
        raise InputError(f"{folder}: expected one image, found {len(images)}")
    return images[0], present[0]
