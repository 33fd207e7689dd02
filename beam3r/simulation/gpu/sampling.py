"""What the kernels share: directions, random numbers, tables and queues. Each lane carries one particle."""

import triton
import triton.language as tl

LANES = tl.constexpr(32)
FIELDS = tl.constexpr(8)  # of a queued particle: position in voxels, direction, energy in MeV, and 1 for a positron
MASS = tl.constexpr(0.51099895)
TOP_MEV = tl.constexpr(20.0)


@triton.jit
def uniforms(seed: tl.tensor, draw: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Four numbers strictly between 0 and 1, for each value of the counter `draw`."""
    a, b, c, d = tl.randint4x(seed, draw, 7)
    return _unit(a), _unit(b), _unit(c), _unit(d)


@triton.jit
def _unit(bits: tl.tensor) -> tl.tensor:
    return ((bits.to(tl.uint32, bitcast=True) >> 9).to(tl.float32) + 0.5) * (1 / 2**23)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(tl.maximum(base, 1e-30)))


@triton.jit
def unit(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    scale = 1 / tl.sqrt(x * x + y * y + z * z + 1e-30)
    return x * scale, y * scale, z * scale


@triton.jit
def sideways(u: tl.tensor, v: tl.tensor, w: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A unit vector at right angles to a direction, on the basis of Duff et al., JCGT 6:1, 2017."""
    sign = tl.where(w < 0, -1.0, 1.0)
    a = -1 / (sign + w)
    b, cosine, sine = u * v * a, tl.cos(6.2831853 * turn), tl.sin(6.2831853 * turn)
    return (
        cosine * (1 + sign * u * u * a) + sine * b,
        cosine * sign * b + sine * (sign + v * v * a),
        -cosine * sign * u - sine * v,
    )


@triton.jit
def deflected(
    u: tl.tensor, v: tl.tensor, w: tl.tensor, versine: tl.tensor, su: tl.tensor, sv: tl.tensor, sw: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The angle comes as 1 - cosine, which keeps small ones in float32."""
    cosine, sine = 1 - versine, tl.sqrt(tl.maximum(versine * (2 - versine), 0.0))
    return unit(cosine * u + sine * su, cosine * v + sine * sv, cosine * w + sine * sw)


@triton.jit
def voxel_at(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, nx: tl.tensor, ny: tl.tensor, nz: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Its index, and whether there is one."""
    inside = (x >= 0) & (y >= 0) & (z >= 0) & (x < nx) & (y < ny) & (z < nz)
    return tl.where(inside, x.to(tl.int32) + nx * (y.to(tl.int32) + ny * z.to(tl.int32)), 0), inside


@triton.jit
def between(first: tl.tensor, stride: tl.constexpr, share: tl.tensor) -> tl.tensor:
    low = tl.load(first)
    return low + share * (tl.load(first + stride) - low)


@triton.jit
def row_at(x: tl.tensor, scale: tl.tensor, steps: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The driver's curves are linear in the square root of x."""
    place = tl.minimum(tl.sqrt(tl.maximum(x, 0.0)) * scale, steps)
    row = place.to(tl.int32)
    return row, place - row


@triton.jit
def push(
    queue: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    chosen: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    u: tl.tensor,
    v: tl.tensor,
    w: tl.tensor,
    energy: tl.tensor,
    positron: tl.tensor,
) -> None:
    """Past the capacity it only counts, which the host sees."""
    flags = chosen.to(tl.int32)
    total = tl.sum(flags)
    if total > 0:
        slot = tl.atomic_add(count, total, sem="relaxed") + tl.cumsum(flags, 0) - 1
        row, kept = queue + slot.to(tl.int64) * FIELDS, chosen & (slot < capacity)
        tl.store(row, x, kept)
        tl.store(row + 1, y, kept)
        tl.store(row + 2, z, kept)
        tl.store(row + 3, u, kept)
        tl.store(row + 4, v, kept)
        tl.store(row + 5, w, kept)
        tl.store(row + 6, energy, kept)
        tl.store(row + 7, positron, kept)


@triton.jit
def refilled(
    row: tl.tensor,
    fresh: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    u: tl.tensor,
    v: tl.tensor,
    w: tl.tensor,
    energy: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A lane whose particle has ended takes the next, so that no lane waits for the longest track."""
    x, y, z = tl.load(row, fresh, x), tl.load(row + 1, fresh, y), tl.load(row + 2, fresh, z)
    u, v, w = tl.load(row + 3, fresh, u), tl.load(row + 4, fresh, v), tl.load(row + 5, fresh, w)
    return x, y, z, u, v, w, tl.load(row + 6, fresh, energy)
