"""Woodcock tracking, as in driver/photons.hh. Charged particles go into a queue."""

import triton
import triton.language as tl

from beam3r.simulation.gpu.sampling import (
    FIELDS,
    LANES,
    MASS,
    deflected,
    push,
    refilled,
    sideways,
    uniforms,
    unit,
    voxel_at,
)

LOWEST_MEV, BINS_PER_LOG, BINS = tl.constexpr(0.01), tl.constexpr(200.0), tl.constexpr(1521)
SHORT_TRACK_MEV = tl.constexpr(0.05)  # such electrons stay in their voxel, unless that is air


@triton.jit(do_not_specialize=range(17))
def photon_kernel(
    photons: tl.tensor,
    count: tl.int32,
    electrons: tl.tensor,
    electron_count: tl.tensor,
    capacity: tl.int32,
    seed: tl.int64,
    deposit: tl.tensor,
    densities: tl.tensor,
    compositions: tl.tensor,
    attenuation: tl.tensor,
    majorants: tl.tensor,
    nx: tl.int32,
    ny: tl.int32,
    nz: tl.int32,
    dx: tl.float32,
    dy: tl.float32,
    dz: tl.float32,
    lanes: tl.constexpr = LANES,
) -> None:
    item, stride = tl.program_id(0) * lanes + tl.arange(0, lanes), tl.num_programs(0) * lanes
    draw, zero = item.to(tl.int64) << 32, tl.zeros([lanes], tl.float32)
    x, y, z, u, v, w, energy = zero, zero, zero, zero, zero, zero + 1, zero + 1
    alive, scattering = zero > 0, zero > 0
    while tl.max((alive | (item < count)).to(tl.int32)) > 0:
        fresh = ~alive & (item < count)
        x, y, z, u, v, w, energy = refilled(photons + item.to(tl.int64) * FIELDS, fresh, x, y, z, u, v, w, energy)
        item, alive = tl.where(fresh, item + stride, item), alive | fresh
        r_path, r_pick, r_share, r_turn = uniforms(seed, draw)
        r_branch, r_ratio, r_accept, _ = uniforms(seed, draw + 1)
        draw += 2

        index = tl.clamp(tl.log(tl.maximum(energy, LOWEST_MEV) / LOWEST_MEV) * BINS_PER_LOG, 0, BINS - 1).to(tl.int32)
        majorant = tl.load(majorants + index)
        length = tl.where(alive & ~scattering, -tl.log(r_path) / majorant, 0.0)
        x, y, z = x + length * u / dx, y + length * v / dy, z + length * w / dz
        voxel, inside = voxel_at(x, y, z, nx, ny, nz)
        alive &= inside
        density = tl.load(densities + voxel)
        row, pick = attenuation + 3 * (tl.load(compositions + voxel) * BINS + index), r_pick * majorant / density
        arrived = alive & ~scattering
        pair = arrived & (pick >= tl.load(row + 1)) & (pick < tl.load(row + 2))
        absorbed = arrived & (pick >= tl.load(row)) & (pick < tl.load(row + 1))
        scattering = alive & (scattering | (pick < tl.load(row)))

        ratio, versine, accepted = _compton(energy / MASS, r_branch, r_ratio, r_accept)
        scattered = scattering & accepted  # the others stay where they are, and try again
        scattering &= ~accepted
        su, sv, sw = sideways(u, v, w, r_turn)
        nu, nv, nw = deflected(u, v, w, versine, su, sv, sw)
        ratio = tl.where(scattered, ratio, 0.0)
        eu, ev, ew = unit(u - ratio * nu, v - ratio * nv, w - ratio * nw)
        shared = tl.maximum(energy - 2 * MASS, 0.0)
        kinetic = tl.where(pair, shared * r_share, energy * (1 - ratio))
        freed, local = pair | absorbed | scattered, (kinetic < SHORT_TRACK_MEV) & (density > 0.1)
        push(electrons, electron_count, capacity, freed & ~local, x, y, z, eu, ev, ew, kinetic, zero)
        push(electrons, electron_count, capacity, pair, x, y, z, u, v, w, shared * (1 - r_share) + 1e-6, zero + 1)

        u, v, w = tl.where(scattered, nu, u), tl.where(scattered, nv, v), tl.where(scattered, nw, w)
        energy = tl.where(scattered, energy * ratio, energy)
        spent = scattered & (energy < LOWEST_MEV)
        left = tl.where(freed & local, kinetic, 0.0) + tl.where(spent, energy, 0.0)
        tl.atomic_add(deposit + voxel, left, left > 0, sem="relaxed")
        alive &= ~(pair | absorbed | spent)


@triton.jit
def _compton(
    k: tl.tensor, r_branch: tl.tensor, r_ratio: tl.tensor, r_accept: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One try at Klein-Nishina, by the mixture of Butcher and Messel, Nucl Phys 20:15, 1960."""
    lowest = 1 / (1 + 2 * k)
    inverse, linear = -tl.log(lowest), (1 - lowest * lowest) / 2
    ratio = tl.where(
        r_branch * (inverse + linear) < inverse, tl.exp(-inverse * r_ratio), tl.sqrt(1 - 2 * linear * r_ratio)
    )
    versine = tl.clamp((1 - ratio) / (ratio * k), 0, 2)
    return ratio, versine, r_accept < 1 - ratio * versine * (2 - versine) / (1 + ratio * ratio)
