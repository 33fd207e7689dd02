"""Angles and new particles, as in driver/electron_scattering.hh and driver/electron_collisions.hh.

A lane makes one try at a time at a distribution that needs rejection, and tries again in the next round.
"""

import math

import triton
import triton.language as tl

from beam3r.simulation.gpu.sampling import MASS, TOP_MEV, between, power, row_at

SOFTEST_MEV = tl.constexpr(0.02)  # of bremsstrahlung
SPECTRUM_STEPS, SPECTRUM_BINS = tl.constexpr(40), tl.constexpr(16)
SPECTRUM_SCALE = tl.constexpr(SPECTRUM_STEPS.value / math.sqrt(TOP_MEV.value))
WIDEST, JOIN = tl.constexpr((math.pi / 6) ** 2), tl.constexpr(2.5)
CORE, CORE_MOMENT = tl.constexpr(1 - math.exp(-2.5)), tl.constexpr(1 - 3.5 * math.exp(-2.5))
TAIL, TAIL_MOMENT = tl.constexpr(math.exp(-2.5) * 2.5 / 1.5), tl.constexpr(math.exp(-2.5) * 2.5**2 / 0.5)


@triton.jit
def scattering_versine(
    lengths: tl.tensor,
    highland: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    mean: tl.tensor,
    r_pick: tl.tensor,
    r_angle: tl.tensor,
) -> tl.tensor:
    """After a step of this many radiation lengths, whose mean cosine should be `mean`."""
    width = highland * (1 + 0.0425 * tl.log(tl.maximum(lengths, 1e-6)))
    momenta = before * (before + 2 * MASS) * after * (after + 2 * MASS) + 1e-30
    variance = tl.minimum(width * width * lengths * (before + MASS) * (after + MASS) / momenta, 1.0)
    scale = variance * (1 - variance / 12)
    root = tl.sqrt(scale * JOIN / 2)
    total, moment = (1 - root * root * root) * TAIL + CORE, (1 - root) * TAIL_MOMENT + CORE_MOMENT
    pick = r_pick * tl.maximum(total, (total - scale * moment) / tl.maximum(mean, 1e-6))
    tail = tl.where(pick < total, scale * JOIN * power(1 - (pick - CORE) / TAIL, -2 / 3), 2 * r_angle)
    narrow = tl.where(pick < CORE, -scale * tl.log(tl.maximum(1 - pick, 1e-30)), tail)

    positive = tl.maximum(mean, 1e-3)
    second = positive * positive * tl.sqrt(positive)
    exponent = (positive + 3 * second) / tl.maximum(positive - second, 1e-7)
    even = (mean < 1e-3) | (r_pick * exponent > (exponent + 2) * mean)
    wide = 2 - 2 * tl.where(even, r_angle, power(r_angle, 1 / (exponent + 1)))
    is_wide = (after < before / 2) | (variance > WIDEST) | (scale * CORE_MOMENT > (1 - 0.999 * mean) * CORE)
    return tl.minimum(tl.where(is_wide, wide, narrow), 2.0)


@triton.jit
def knock_on(
    energy: tl.tensor, positron: tl.tensor, cut: tl.tensor, r_share: tl.tensor, r_accept: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The share of the energy that is handed on, by Moller's or Bhabha's cross section, and whether it is accepted."""
    highest, gamma = tl.where(positron, 1.0, 0.5), 1 + energy / MASS
    share = tl.minimum(1 / (1 / highest + r_share * (energy / cut - 1 / highest)), 0.999999)
    exchange, odds = (2 * gamma - 1) / (gamma * gamma), share / (1 - share)
    moller = (1 + odds * odds + (1 - exchange) * share * share - exchange * odds) / 2.25
    y = 1 / (1 + gamma)
    z = 1 - 2 * y
    series = 2 - y * y - share * (z * (3 + y * y) - share * (z * z * z + z * z - share * z * z * z))
    return share, r_accept < tl.where(positron, 1 - (1 - 1 / (gamma * gamma)) * share * series, moller)


@triton.jit
def knock_on_versine(energy: tl.tensor, share: tl.tensor) -> tl.tensor:
    return 1 - tl.sqrt(share * (energy + 2 * MASS) / (share * energy + 2 * MASS))


@triton.jit
def radiation(
    energy: tl.tensor, spectrum: tl.tensor, r_share: tl.tensor, r_accept: tl.tensor, r_angle: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A bremsstrahlung photon's share of the energy, its versine, and whether it is accepted."""
    share = power(tl.maximum(energy / SOFTEST_MEV, 1.0), -r_share)
    row, place = row_at(energy, SPECTRUM_SCALE, SPECTRUM_STEPS)
    column = tl.minimum((share * SPECTRUM_BINS).to(tl.int32), SPECTRUM_BINS - 1)
    beta, rest = tl.sqrt(energy * (energy + 2 * MASS)) / (energy + MASS), 2 * r_angle - 1
    accepted = r_accept < between(spectrum + row * SPECTRUM_BINS + column, SPECTRUM_BINS, place)
    return share, (1 - beta) * (1 - rest) / (1 + beta * rest), accepted


@triton.jit
def annihilation(energy: tl.tensor, r_share: tl.tensor, r_accept: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In flight, by Heitler: the first photon's share of the total energy, its versine, and whether it is accepted."""
    tau, total = energy / MASS, energy + 2 * MASS
    momentum = tl.sqrt(energy * total)
    lowest = (1 - momentum / total) / 2
    share = lowest * power((1 - lowest) / lowest, r_share)
    accepted = r_accept < 1 - share + (2 * (tau + 1) * share - 1) / (share * (tau + 2) * (tau + 2))
    return share, tl.clamp(1 - (share * total - MASS) / (share * momentum), 0, 2), accepted
