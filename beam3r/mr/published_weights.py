"""The synthetic-CT generators that the authors of BEAM3R released, as bundles of the paper preset."""

from pathlib import Path

from beam3r.errors import InputError
from beam3r.io.files import naming
from beam3r.mr.bundles import GeneratorBundle
from beam3r.mr.config import paper_preset
from beam3r.mr.networks import build_model
from beam3r.nets.config import VOXEL_XYZ_MM
from beam3r.nets.published_weights import import_record, load_published
from beam3r.plan.beams import Particle

HU_MEAN_AND_STD: dict[tuple[Particle, str], tuple[float, float]] = {
    ("photon", "thorax"): (-833.3498, 392.09082),
    ("photon", "abdomen"): (-745.2554, 449.003),
    ("proton", "thorax"): (-833.670170710637, 392.1102279271835),
    ("proton", "abdomen"): (-747.9256235758463, 448.10583157009546),
}


def is_generator(state: dict[str, object]) -> bool:
    return any(key.startswith("swinViT.") for key in state)


def import_generator(path: Path, theirs: dict[str, object]) -> GeneratorBundle:
    """Only the file's name tells its grid and its HU statistics, and the other region's would be 90 HU off."""
    with naming(path):
        named = [key for key in HU_MEAN_AND_STD if all(word in path.name.lower() for word in key)]
        if len(named) != 1:
            raise InputError(
                "a generator's name must say photon or proton, and thorax or abdomen, as in sct_photon_thorax.pth"
            )
        particle, region = named[0]
        model = build_model(paper_preset(region, VOXEL_XYZ_MM[particle], *HU_MEAN_AND_STD[particle, region]))
        load_published(model.network, theirs, "generator")
    return GeneratorBundle(model.eval(), [import_record(path)])
