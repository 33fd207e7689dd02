"""One zlib stream of mostly zero float32 voxels, made in time proportional to the others.

Zeros become deflate blocks that were compressed once. Runs of dose become stored blocks: their mantissas are noise to
deflate, so compressing them would cost most of the time and save little. Adler-32 is linear in the bytes, so zeros add
nothing to its two sums, and only the stream's length enters at the end.
"""

import struct
import zlib
from typing import BinaryIO

import numpy as np
from numba import njit, types

from beam3r.io.runs import MAX_RUN, TABLE, WORDS, Runs
from beam3r.kernels.jit import compiled

ADLER_MODULUS = 65521
BUFFER_BYTES = 1 << 18  # small enough to stay in cache between encoding and writing
EXACT_GAPS = 1024  # every shorter gap has a block of its own; longer ones are put together from powers of two
GAP_VOXELS = np.array([*range(EXACT_GAPS), *(EXACT_GAPS << np.arange(9))], np.int64)


def _zero_blocks() -> tuple[np.ndarray, np.ndarray]:
    """The blocks for GAP_VOXELS end to end, and their offsets.

    A full flush makes each one independent of what precedes it, and ends it with an empty stored block. Rewriting the
    length in its last four bytes lets that stored block carry the run that follows the gap.
    """
    stream = zlib.compressobj(wbits=-9, memLevel=5, strategy=zlib.Z_RLE)
    blocks = [stream.compress(bytes(4 * gap)) + stream.flush(zlib.Z_FULL_FLUSH) for gap in GAP_VOXELS.tolist()]
    return np.frombuffer(b"".join(blocks), np.uint8), np.cumsum([0, *map(len, blocks)])


_BLOCKS, _OFFSETS = _zero_blocks()
_STEP_BYTES = int(np.diff(_OFFSETS).max()) + 4 * MAX_RUN  # the most that one step of the encoder adds


class SparseDeflate:
    """Writes the stream to `file`. Runs must come in ascending order; whatever they skip is zero."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._buffer = np.empty(BUFFER_BYTES, np.uint8)
        self._state = np.zeros(3, np.int64)  # voxels encoded, sum of bytes, sum of offset x byte
        self._size = file.write(b"\x78\x01")

    def write(self, runs: Runs, first_voxel: int) -> None:
        """Append runs whose grid starts at `first_voxel` of the stream."""
        words, data = runs.values.view(np.uint32), runs.values.view(np.uint8)
        table = runs.table
        while len(table):
            done, filled = _encode(words, data, table, first_voxel, _BLOCKS, _OFFSETS, self._state, self._buffer)
            self._size += self._file.write(self._buffer[:filled].data)
            table = table[done:]

    def finish(self, voxels: int) -> int:
        """Pad with zeros to `voxels` in all, end the stream, and return its length in bytes."""
        self.write(Runs(np.empty(0, np.float32), np.zeros((1, 3), np.int64)), voxels)
        _, plain, weighted = self._state.tolist()
        low = (1 + plain) % ADLER_MODULUS
        high = (4 * voxels * (1 + plain) - weighted) % ADLER_MODULUS
        return self._size + self._file.write(b"\x03\x00" + struct.pack(">HH", high, low))  # an empty final block first


@njit(inline="always")
def _copy(source: np.ndarray, start: int, length: int, target: np.ndarray, filled: int) -> int:
    for i in range(np.uint64(length)):
        target[np.uint64(filled) + i] = source[np.uint64(start) + i]
    return filled + length


@njit(inline="always")
def _byte_sums(words: np.ndarray, start: int, length: int) -> tuple[int, int]:
    """The sum of a run's bytes, and of each byte times its offset in the run. Casts keep vector lanes at 32 bits."""
    plain, weighted = np.uint32(0), np.uint32(0)
    for i in range(np.uint64(length)):
        word = words[np.uint64(start) + i]
        b0, b1, b2, b3 = word & 255, (word >> 8) & 255, (word >> 16) & 255, word >> 24
        together = np.uint32(b0 + b1 + b2 + b3)
        plain = np.uint32(plain + together)
        weighted = np.uint32(
            weighted + np.uint32(np.uint32(4 * np.int64(i)) * together) + np.uint32(b1 + 2 * b2 + 3 * b3)
        )
    return np.int64(plain), np.int64(weighted)  # type: ignore[return-value]


_BYTES = WORDS.copy(dtype=types.uint8)


@compiled(
    (WORDS, _BYTES, TABLE, types.int64, _BYTES, types.int64[::1], types.int64[::1], types.uint8[::1]),
)
def _encode(
    words: np.ndarray,
    data: np.ndarray,
    table: np.ndarray,
    first_voxel: int,
    blocks: np.ndarray,
    offsets: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Encode until the runs end or `out` is full. Returns the runs finished and the bytes filled."""
    run, filled = 0, 0
    while run < len(table) and filled + _STEP_BYTES <= len(out):
        source, target, length = table[run, 0], first_voxel + table[run, 1], table[run, 2]
        gap = target - state[0]
        if gap < 0:
            raise ValueError("runs must come in ascending order")
        block = gap if gap < EXACT_GAPS else np.searchsorted(GAP_VOXELS, gap, side="right") - 1
        filled = _copy(blocks, offsets[block], offsets[block + 1] - offsets[block], out, filled)
        state[0] += GAP_VOXELS[block]
        if state[0] == target:
            size = 4 * length
            out[filled - 4], out[filled - 3] = size & 255, size >> 8
            out[filled - 2], out[filled - 1] = ~size & 255, (~size >> 8) & 255
            filled = _copy(data, 4 * source, size, out, filled)
            plain, weighted = _byte_sums(words, source, length)
            state[0] += length
            state[1] = (state[1] + plain) % ADLER_MODULUS
            state[2] = (state[2] + 4 * target % ADLER_MODULUS * plain + weighted) % ADLER_MODULUS
            run += 1
    return run, filled
