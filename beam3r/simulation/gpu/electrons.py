"""Condensed histories of electrons and positrons, as in driver/electrons.hh. New particles go into queues."""

import math

import triton
import triton.language as tl

from beam3r.simulation.gpu.collisions import (
    SOFTEST_MEV,
    annihilation,
    knock_on,
    knock_on_versine,
    radiation,
    scattering_versine,
)
from beam3r.simulation.gpu.sampling import (
    FIELDS,
    LANES,
    MASS,
    TOP_MEV,
    between,
    deflected,
    power,
    push,
    refilled,
    row_at,
    sideways,
    uniforms,
    unit,
    voxel_at,
)

STEPS = tl.constexpr(350)  # of each curve, which has two rows more
ENERGY_SCALE = tl.constexpr(STEPS.value / math.sqrt(TOP_MEV.value))
LOWEST_MEV, FAR_MM = tl.constexpr(0.01), tl.constexpr(1e9)
NUDGE = tl.constexpr(2e-4)  # voxels past a face, which float32 still resolves 2,000 voxels from the corner
MOVING, KNOCKING, RADIATING, ANNIHILATING = (tl.constexpr(state) for state in range(4))


@triton.jit(do_not_specialize=range(23))
def electron_kernel(
    electrons: tl.tensor,
    count: tl.int32,
    new_electrons: tl.tensor,
    electron_count: tl.tensor,
    new_photons: tl.tensor,
    photon_count: tl.tensor,
    capacity: tl.int32,
    seed: tl.int64,
    deposit: tl.tensor,
    densities: tl.tensor,
    media: tl.tensor,
    constants: tl.tensor,
    by_energy: tl.tensor,
    collisions: tl.tensor,
    energy_at: tl.tensor,
    spectrum: tl.tensor,
    bend: tl.float32,  # MeV per mm of curvature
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
    to_collision, scatter_limit, state = zero, zero, tl.zeros([lanes], tl.int32)
    alive, positron, on_face = zero > 0, zero > 0, zero > 0
    while tl.max((alive | (item < count)).to(tl.int32)) > 0:
        fresh, queued = ~alive & (item < count), electrons + item.to(tl.int64) * FIELDS
        x, y, z, u, v, w, energy = refilled(queued, fresh, x, y, z, u, v, w, energy)
        positron = tl.where(fresh, tl.load(queued + 7, fresh, 0.0) > 0, positron)
        item, alive, on_face = tl.where(fresh, item + stride, item), alive | fresh, on_face & ~fresh
        r_free, r_turn, r_pick, r_angle = uniforms(seed, draw)
        r_kind, r_share, r_accept, r_azimuth = uniforms(seed, draw + 1)
        r_emission, r_next, r_axis, _ = uniforms(seed, draw + 2)
        draw += 3
        to_collision, scatter_limit = (
            tl.where(fresh, -tl.log(r_free), to_collision),
            tl.where(fresh, FAR_MM, scatter_limit),
        )

        voxel, inside = voxel_at(x, y, z, nx, ny, nz)
        alive &= inside
        state = tl.where(alive, state, MOVING)
        density, medium = tl.load(densities + voxel), 2 * tl.load(media + voxel) + positron.to(tl.int32)
        row, place = row_at(energy, ENERGY_SCALE, STEPS)
        curves = by_energy + 4 * (medium * (STEPS + 2) + row)
        mass_range, rate = between(curves, 4, place), between(curves + 2, 4, place)
        track, free_path = mass_range / density + 1e-12, between(curves + 1, 4, place) / density
        safe = _to_nearest_face(x, y, z, dx, dy, dz)
        stopped = alive & (state == MOVING) & ((energy < LOWEST_MEV) | (~on_face & (track < safe)))
        moving = alive & (state == MOVING) & ~stopped

        # Direction is lost at a rate that grows as the range runs out: depth = reach (1 - (1 - path / range)^exponent).
        exponent = 1 + track / free_path
        reach = track / exponent
        scatter_limit = tl.where(moving & on_face, 0.2 * tl.maximum(track, free_path), scatter_limit)
        collision_path = to_collision / (rate * density + 1e-12)
        path = tl.where(track < 1, track, 0.8 * track + 0.2 * (2 - 1 / track))
        path = tl.minimum(tl.minimum(path, scatter_limit), collision_path)
        length = reach * _one_less_power(path / track, exponent)
        curvature = tl.where(
            moving, tl.where(positron, -bend, bend) / tl.sqrt(energy * (energy + 2 * MASS) + 1e-30), 0.0
        )
        arc_limit = 0.6 / (tl.abs(curvature) + 1e-9)
        # A chord points half-way round its arc.
        lead = curvature * tl.minimum(tl.minimum(length, _to_next_voxel(x, y, z, u, v, w, dx, dy, dz)), arc_limit) / 2
        u, v = _turned(u, v, lead)
        to_face = _to_next_voxel(x, y, z, u, v, w, dx, dy, dz)
        allowed = tl.minimum(to_face, arc_limit)
        on_face = tl.where(moving, to_face <= tl.minimum(length, arc_limit), on_face)
        path = tl.where(allowed < length, track * _one_less_power(allowed / reach, 1 / exponent), path)
        length, path = tl.where(moving, tl.minimum(length, allowed), 0.0), tl.where(moving, path, 0.0)
        x, y, z = x + length * u / dx, y + length * v / dy, z + length * w / dz
        u, v = _turned(u, v, curvature * length - lead)

        row, place_left = row_at(mass_range - path * density, tl.load(constants + 4 * medium + 3), STEPS)
        by_range = tl.minimum(energy, between(energy_at + medium * (STEPS + 2) + row, 1, place_left))
        loss = tl.where(path < 0.02 * track, path * density * between(curves + 3, 4, place), energy - by_range)
        loss = tl.where(stopped | (moving & (path >= track)), energy, tl.minimum(loss, energy))
        tl.atomic_add(deposit + voxel, loss, moving | stopped, sem="relaxed")
        before, energy = energy, energy - loss
        stopped |= moving & (energy <= 0)
        _, inside = voxel_at(x, y, z, nx, ny, nz)
        alive &= inside & ~stopped
        moving &= alive
        energy = tl.where(alive, energy, 1.0)

        su, sv, sw = sideways(u, v, w, r_turn)
        shift = 0.73 * tl.sqrt(tl.maximum((path - length) * (path + length), 0.0))
        shift = tl.where(moving & ~on_face, tl.minimum(shift, 0.99 * _to_nearest_face(x, y, z, dx, dy, dz)), 0.0)
        x, y, z = x + shift * su / dx, y + shift * sv / dy, z + shift * sw / dz
        mean = tl.minimum((1 - length / reach) / tl.maximum(1 - path / track, 1e-7), 1.0)
        lengths, highland = path * density * tl.load(constants + 4 * medium + 1), tl.load(constants + 4 * medium + 2)
        versine = scattering_versine(lengths, highland, before, energy, mean, r_pick, r_angle)
        u, v, w = deflected(u, v, w, tl.where(moving, versine, 0.0), su, sv, sw)

        # Nothing happens for the share of the drawn rate that the particle lost while it slowed.
        collides, cut = moving & (path >= collision_path), tl.load(constants + 4 * medium)
        to_collision = tl.where(collides, -tl.log(r_next), to_collision - path * rate * density)
        row, place = row_at(energy, ENERGY_SCALE, STEPS)
        rates = collisions + 3 * (medium * (STEPS + 2) + row)
        first = between(rates, 3, place)
        second = first + between(rates + 1, 3, place)
        third = second + between(rates + 2, 3, place)
        pick = r_kind * tl.maximum(rate, third)
        state = tl.where(collides & (pick < third), ANNIHILATING, state)
        state = tl.where(collides & (pick < second), tl.where(energy > SOFTEST_MEV, RADIATING, MOVING), state)
        state = tl.where(collides & (pick < first), KNOCKING, state)
        state = tl.where((state == KNOCKING) & (cut >= energy * tl.where(positron, 1.0, 0.5)), MOVING, state)

        su, sv, sw = sideways(u, v, w, r_azimuth)
        handed, knocked = knock_on(energy, positron, cut, r_share, r_accept)
        radiated, versine, emitted = radiation(energy, spectrum, r_share, r_accept, r_emission)
        knocked, emitted = knocked & (state == KNOCKING), emitted & (state == RADIATING)
        handed = tl.where(knocked, handed, tl.where(emitted, radiated, 0.0))
        nu, nv, nw = deflected(u, v, w, tl.where(knocked, knock_on_versine(energy, handed), versine), su, sv, sw)
        push(new_electrons, electron_count, capacity, knocked, x, y, z, nu, nv, nw, handed * energy, zero)
        push(new_photons, photon_count, capacity, emitted, x, y, z, nu, nv, nw, handed * energy, zero)

        at_rest = stopped & positron & inside
        if tl.max((at_rest | (state == ANNIHILATING)).to(tl.int32)) > 0:
            share, versine, in_flight = annihilation(energy, r_share, r_accept)
            ends = at_rest | (in_flight & (state == ANNIHILATING))
            kinetic, share = tl.where(at_rest, 0.0, energy), tl.where(at_rest, 0.5, share)
            total = kinetic + 2 * MASS
            nu, nv, nw = deflected(u, v, w, tl.where(at_rest, 2 * r_axis, versine), su, sv, sw)
            push(new_photons, photon_count, capacity, ends, x, y, z, nu, nv, nw, share * total, zero)
            momentum = tl.sqrt(kinetic * total) / (share * total)
            nu, nv, nw = unit(momentum * u - nu, momentum * v - nv, momentum * w - nw)
            push(new_photons, photon_count, capacity, ends, x, y, z, nu, nv, nw, (1 - share) * total, zero)
            alive &= ~ends
        u, v, w = deflected(u, v, w, tl.where(knocked, knock_on_versine(energy, 1 - handed), 0.0), -su, -sv, -sw)
        energy *= 1 - handed
        state = tl.where(knocked | emitted | ~alive, MOVING, state)


@triton.jit
def _one_less_power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """1 - (1 - x)^exponent, precise for small x too."""
    series = 1 + (1 - exponent) * x / 2 * (1 + (2 - exponent) * x / 3 * (1 + (3 - exponent) * x / 4))
    return tl.where(x * (1 + exponent) > 0.1, 1 - power(1 - x, exponent), exponent * x * series)


@triton.jit
def _turned(u: tl.tensor, v: tl.tensor, angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """About z; a Cayley rotation, true to third order."""
    t = angle / 2 * (1 + angle * angle / 12)
    cosine, sine = (1 - t * t) / (1 + t * t), 2 * t / (1 + t * t)
    return cosine * u - sine * v, sine * u + cosine * v


@triton.jit
def _to_face(place: tl.tensor, direction: tl.tensor, voxel_mm: tl.tensor) -> tl.tensor:
    within = place - tl.floor(place)
    return (tl.where(direction > 0, 1 - within, within) + NUDGE) * voxel_mm / (tl.abs(direction) + 1e-12)


@triton.jit
def _to_next_voxel(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    u: tl.tensor,
    v: tl.tensor,
    w: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    dz: tl.tensor,
) -> tl.tensor:
    return tl.minimum(tl.minimum(_to_face(x, u, dx), _to_face(y, v, dy)), _to_face(z, w, dz))


@triton.jit
def _to_nearest_face(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, dx: tl.tensor, dy: tl.tensor, dz: tl.tensor
) -> tl.tensor:
    along_x, along_y = tl.abs(x - tl.floor(x + 0.5)) * dx, tl.abs(y - tl.floor(y + 0.5)) * dy
    return tl.minimum(tl.minimum(along_x, along_y), tl.abs(z - tl.floor(z + 0.5)) * dz)
