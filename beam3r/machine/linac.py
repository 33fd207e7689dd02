"""A photon machine."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from beam3r.errors import InputError
from beam3r.plan.beams import ControlPoint, Particle
from beam3r.settings import require_flag, require_name, require_rising, settle_number, settle_numbers

HIGHEST_MEV = 20.0
SPECTRUM_KEYS = "spectrum_edges_mev", "spectrum_weights"
SAME_NOMINAL_SHARE = 0.1  # a beam's name may differ by this much from the end of its spectrum


@dataclass(frozen=True)
class Linac:
    """A point source with flat fluence behind an ideal MLC, in a uniform magnetic field along z."""

    particle: ClassVar[Particle] = "photon"

    name: str
    sad_mm: float
    leaf_pairs: int
    leaf_width_mm: float
    jaw_mm: float
    field_z_tesla: float
    photons_per_cm2: float
    upstream_air: bool
    air_before_source_mm: float  # the challenge's photons start on a plane behind their focal point
    spectrum_edges_mev: tuple[float, ...]
    spectrum_weights: tuple[float, ...]  # photons in each bin, on any scale

    def __post_init__(self) -> None:
        require_name(self, "name")
        settle_number(self, "sad_mm", 100, 10_000)
        settle_number(self, "leaf_pairs", 1, 1000, whole=True)
        settle_number(self, "leaf_width_mm", 0.1, 1000)
        settle_number(self, "jaw_mm", 1, 1000)
        settle_number(self, "field_z_tesla", -10, 10)
        settle_number(self, "photons_per_cm2", 1, 1e15)
        require_flag(self, "upstream_air")
        settle_number(self, "air_before_source_mm", 0, 5000)
        settle_numbers(self, "spectrum_edges_mev", None, 0, HIGHEST_MEV)
        require_rising(self, "spectrum_edges_mev", 2)
        settle_numbers(self, "spectrum_weights", len(self.spectrum_edges_mev) - 1, 0, 1e30)
        if not any(self.spectrum_weights):
            raise InputError("spectrum_weights: all are 0")

    @property
    def field(self) -> str:
        tesla = self.field_z_tesla
        return f"{abs(tesla):g} T along {'+' if tesla > 0 else '-'}z" if tesla else "0 T"

    @property
    def summary(self) -> str:
        beam = f"{self.spectrum_edges_mev[-1]:g} MV photons, {self.leaf_pairs} leaf pairs of {self.leaf_width_mm:g} mm"
        return f"{beam}, {self.field}, in {'air' if self.upstream_air else 'vacuum'}"

    def check(self, point: ControlPoint) -> None:
        """Refuse what this machine cannot deliver."""
        if abs(point.sad_mm - self.sad_mm) > 0.01:
            raise InputError(f"SAD: the machine has {self.sad_mm:g} mm, got {point.sad_mm:g} mm")
        for field, tips in ("mlc_left_int_mm", point.left_mm), ("mlc_right_int_mm", point.right_mm):
            if len(tips) != self.leaf_pairs:
                raise InputError(f"{field}: the machine's MLC has {self.leaf_pairs} leaf pairs, got {len(tips)}")
        if self.field_z_tesla and point.couch_deg % 360:
            raise InputError(
                f"couch_angle: a turned couch is not modelled in a magnetic field, and the machine has {self.field};"
                f" got {point.couch_deg:g} degrees"
            )
        highest_mev = self.spectrum_edges_mev[-1]
        for kind, value, quote in point.claims:
            if kind == "nominal_mv" and abs(value - highest_mev) > SAME_NOMINAL_SHARE * highest_mev:
                raise InputError(f"{quote}, but machine {self.name} has only {highest_mev:g} MV photons")
            if kind == "jaw_mm" and value < self.jaw_mm:
                raise InputError(
                    f"{quote}, but only jaws that are open to {self.jaw_mm:g} mm are modelled;"
                    " shape the field with the leaves"
                )

    def openings_mm(self, point: ControlPoint) -> np.ndarray:
        """One row for each open leaf pair: left, right, lower and upper edge in the isocentre plane."""
        lower = (np.arange(self.leaf_pairs) - self.leaf_pairs / 2) * self.leaf_width_mm
        edges = np.c_[point.left_mm, point.right_mm, lower, lower + self.leaf_width_mm].clip(-self.jaw_mm, self.jaw_mm)
        return edges[(edges[:, 1] > edges[:, 0]) & (edges[:, 3] > edges[:, 2])]

    def area_cm2(self, point: ControlPoint) -> float:
        left, right, lower, upper = self.openings_mm(point).T
        return float((right - left) @ (upper - lower) / 100)

    def share_below(self, energy_mev: np.ndarray) -> np.ndarray:
        """The spectrum's cumulative distribution."""
        photons = np.r_[0, np.cumsum(self.spectrum_weights)]
        return np.interp(energy_mev, self.spectrum_edges_mev, photons / photons[-1])
