"""The typed configuration of a dose model, and its presets."""

from dataclasses import dataclass
from typing import Literal

from beam3r.geometry.grid import Vector
from beam3r.machine import Machine, challenge_machine
from beam3r.physics.spectrum import Spectrum
from beam3r.plan.beams import Particle

Preset = Literal["lean", "paper"]


@dataclass(frozen=True)
class Layer:
    """A convolution within each depth plane; or, for `depth`, a residual one across the planes."""

    kind: Literal["plane", "down", "up", "depth"]
    width: int
    kernel: int = 4
    slope: float = 0.2  # of the leaky ReLU after it; 1 is no activation


@dataclass(frozen=True)
class NetworkConfig:
    inputs: int  # channels before packing
    encoder: tuple[Layer, ...]
    decoder: tuple[Layer, ...]
    passes: int  # along depth
    blocks: int  # Mamba-3 blocks in each pass and direction
    d_state: int
    headdim: int
    mix_kernel: int
    bidirectional: bool = False
    skips: bool = False
    dropout: float = 0.0
    energy_prefix: Literal["none", "table", "smooth"] = "none"
    constant_prefix: int = 0
    plane_gain: bool = False
    bragg_head: bool = False


@dataclass(frozen=True)
class LatticeConfig:
    voxel_xyz_mm: Vector  # images are brought to this spacing
    node_spacing_mm: tuple[float, float]  # along depth and height
    nodes: tuple[int, int, int] | None = None  # a fixed cuboid; otherwise cropped to the beam, with an analytic dose


@dataclass(frozen=True)
class Spectra:
    """The spectra between which a model has learned to interpolate. See physics.spectrum for the two measures."""

    lowest_mean_mev: float
    highest_mean_mev: float
    widest: float

    def cover(self, spectrum: Spectrum) -> bool:
        return self.lowest_mean_mev <= spectrum.mean_mev <= self.highest_mean_mev and spectrum.width <= self.widest


@dataclass(frozen=True)
class ModelConfig:
    preset: Preset
    beam_model: Machine  # the one that is used unless another is given
    trained_on: Machine  # that of the latest labels, which says what the weights can honour
    lattice: LatticeConfig
    network: NetworkConfig
    dose_scale_gy: float  # the largest dose in training, and the unit of a network that has no analytic dose
    linear: bool = False  # a photon model that is linear in fluence by construction, and follows the spectrum
    spectra: Spectra | None = None  # without them, only that of `trained_on`

    @property
    def particle(self) -> Particle:
        return self.trained_on.particle


VOXEL_XYZ_MM: dict[Particle, Vector] = {"photon": (2.0, 2.0, 2.0), "proton": (1.0, 1.0, 3.0)}


def _published_layers(first: int, last_slope: float) -> tuple[tuple[Layer, ...], tuple[Layer, ...]]:
    encoder = Layer("down", first), Layer("plane", 2 * first, 3), Layer("down", 4 * first), Layer("down", 4 * first)
    decoder = Layer("up", 2 * first), Layer("up", first), Layer("up", first, slope=last_slope), Layer("plane", 4, 1, 1)
    return encoder, decoder


def _depth(width: int) -> Layer:
    return Layer("depth", width, 3)


_NETWORKS: dict[tuple[Preset, Particle], NetworkConfig] = {
    ("paper", "photon"): NetworkConfig(
        2, *_published_layers(32, 0.2), 2, 2, d_state=128, headdim=64, mix_kernel=7, bidirectional=True, dropout=0.05
    ),
    ("paper", "proton"): NetworkConfig(
        4,
        *_published_layers(24, 0.0),
        passes=2,
        blocks=2,
        d_state=128,
        headdim=64,
        mix_kernel=7,
        dropout=0.05,
        energy_prefix="table",
        constant_prefix=4,
        plane_gain=True,
        bragg_head=True,
    ),
    ("lean", "photon"): NetworkConfig(
        2,
        (Layer("down", 24), _depth(24), Layer("down", 32), _depth(32)),
        (Layer("up", 24), _depth(24), Layer("up", 16, slope=1)),
        passes=1,
        blocks=1,
        d_state=16,
        headdim=64,
        mix_kernel=3,
        skips=True,
    ),
    ("lean", "proton"): NetworkConfig(
        6,
        (Layer("plane", 24, 1), _depth(24), Layer("down", 40), _depth(40), Layer("down", 48)),
        (Layer("up", 40), _depth(40), Layer("up", 24), _depth(24), Layer("plane", 12, 3, 1)),
        passes=1,
        blocks=2,
        d_state=16,
        headdim=48,
        mix_kernel=3,
        skips=True,
        energy_prefix="smooth",
    ),
}
_NODES: dict[tuple[Preset, Particle], tuple[tuple[float, float], tuple[int, int, int] | None]] = {
    ("paper", "photon"): ((1.0, 1.0), (768, 400, 200)),
    ("paper", "proton"): ((0.5, 0.5), (1024, 256, 48)),
    ("lean", "photon"): ((2.0, 1.5), None),
    ("lean", "proton"): ((2.0, 1.0), None),
}
_PUBLISHED_DOSE_SCALE_GY = {"photon": 1.17949e-4, "proton": 1.7444121185690165e-3}


def preset(name: Preset, particle: Particle) -> ModelConfig:
    return ModelConfig(
        name,
        challenge_machine(particle),
        challenge_machine(particle),
        LatticeConfig(VOXEL_XYZ_MM[particle], *_NODES[name, particle]),
        _NETWORKS[name, particle],
        _PUBLISHED_DOSE_SCALE_GY[particle],
        linear=(name, particle) == ("lean", "photon"),
    )
