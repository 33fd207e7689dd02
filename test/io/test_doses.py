import errno
import zlib
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.geometry.grid import Grid, Patch
from beam3r.io.doses import StackWriter, write_maps_and_sum, write_patch
from beam3r.io.map_folder import MapFile
from beam3r.io.runs import Runs

SMALL = Grid((4, 5, 6), (1.0, 1.0, 3.0))


def write_stack(path, grid, patches):
    with StackWriter(path, grid, len(patches)) as writer:
        for patch in patches:
            writer.append(Runs.of(patch, grid))


def body_of(path):
    return path.read_bytes().split(b"ElementDataFile = LOCAL\n", 1)[1]


def random_patch(rng, grid):
    """Any box, empty or whole included, from nearly empty to full, of any bit patterns."""
    start = [int(rng.integers(n)) * int(rng.random() < 0.7) for n in grid.shape_zyx]
    room = np.subtract(grid.shape_zyx, start)
    shape = np.where(rng.random(3) < 0.3, room, rng.integers(room + 1))
    bits = rng.integers(2**32, size=shape, dtype=np.uint32) * (rng.random(shape) < rng.choice([0.001, 0.05, 0.5, 1]))
    return Patch(tuple(start), bits.view(np.float32))


@pytest.mark.parametrize("seed", range(60))
def test_any_patches_decode_to_the_same_bits(tmp_path, seed):
    rng = np.random.default_rng(seed)
    grid = Grid(tuple(int(rng.choice(n)) for n in ([1, 3, 17], [1, 8, 31], [1, 7, 64, 1025, 2500])), (1.0, 1.0, 1.0))
    patches = [random_patch(rng, grid) for _ in range(rng.integers(1, 5))]
    write_stack(tmp_path / "stack.mha", grid, patches)
    expected = b"".join(patch.expand(grid).tobytes() for patch in patches)
    assert zlib.decompress(body_of(tmp_path / "stack.mha")) == expected
    assert sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "stack.mha")).tobytes() == expected


def test_every_short_gap_and_those_around_powers_of_two(tmp_path):
    gaps = [*range(1100), *(2**k + d for k in range(11, 21) for d in (-1, 0, 1))]
    grid = Grid((1, sum(gaps) + len(gaps), 1), (1.0, 1.0, 1.0))
    values = np.zeros(grid.shape_zyx, np.float32)
    values[0, np.cumsum(np.add(gaps, 1)) - 1] = 0.1
    write_patch(tmp_path / "map.mha", grid, Patch((0, 0, 0), values))
    assert zlib.decompress(body_of(tmp_path / "map.mha")) == values.tobytes()


def test_checksum_survives_the_largest_bytes(tmp_path):
    grid = Grid((2, 40, 4096), (1.0, 1.0, 1.0))
    values = np.full(grid.shape_zyx, 2**32 - 1, np.uint32).view(np.float32)
    write_patch(tmp_path / "map.mha", grid, Patch((0, 0, 0), values))
    assert zlib.decompress(body_of(tmp_path / "map.mha")) == values.tobytes()


@pytest.mark.parametrize("frames", [1, 3])
def test_geometry_is_what_simpleitk_gives_a_joined_series(tmp_path, frames):
    direction = sitk.Euler3DTransform((0, 0, 0), 0.1, 0.2, 0.3).GetMatrix()
    grid = Grid((4, 5, 6), (0.9765625, 1 / 3, 2.5), (-249.1, 1e-7, 3 / 7), direction)
    write_stack(tmp_path / "stack.mha", grid, [Patch.empty()] * frames)
    frame = sitk.Image(6, 5, 4, sitk.sitkFloat32)
    frame.SetSpacing(grid.spacing_xyz_mm)
    frame.SetOrigin(grid.origin_xyz_mm)
    frame.SetDirection(direction)
    expected, found = sitk.JoinSeries([frame] * frames), sitk.ReadImage(tmp_path / "stack.mha")
    for getter in "GetSize", "GetSpacing", "GetOrigin", "GetDirection", "GetPixelID":
        assert getattr(found, getter)() == getattr(expected, getter)()


def test_an_empty_map_shrinks_nearly_a_thousandfold(tmp_path):
    write_patch(tmp_path / "map.mha", Grid((110, 450, 450), (1.0, 1.0, 3.0)), Patch.empty())
    assert (tmp_path / "map.mha").stat().st_size < 4 * 110 * 450 * 450 / 900


def test_a_strided_read_only_float64_patch_is_converted(tmp_path):
    values = np.arange(48.0).reshape(2, 4, 6)[:, ::2, ::-2]
    values.flags.writeable = False
    write_patch(tmp_path / "map.mha", SMALL, Patch(tuple(np.ones(3, np.int32)), values))
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "map.mha"))[1:3, 1:3, 1:4], values)


@pytest.mark.parametrize("start", [(3, 0, 0), (0, 0, 5), (0, -1, 0)])
def test_a_patch_outside_the_grid_is_refused(start):
    with pytest.raises(ValueError, match="does not fit"):
        Runs.of(Patch(start, np.ones((2, 2, 2), np.float32)), SMALL)


def test_a_stack_that_lacks_a_map_gets_no_header(tmp_path):
    with pytest.raises(ValueError, match="expected 2 maps"), StackWriter(tmp_path / "stack.mha", SMALL, 2) as writer:
        writer.append(Runs.of(Patch.empty(), SMALL))
    assert b"NDims" not in (tmp_path / "stack.mha").read_bytes()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("side", [2, 60])
def test_a_full_disk_is_reported_with_the_file(side):
    grid = Grid((side,) * 3, (1.0, 1.0, 1.0))
    with pytest.raises(OSError, match="/dev/full") as caught:
        write_patch(Path("/dev/full"), grid, Patch((0, 0, 0), np.ones(grid.shape_zyx, np.float32)))
    assert caught.value.errno == errno.ENOSPC


def test_maps_are_unweighted_and_their_sum_is_weighted(tmp_path):
    rng = np.random.default_rng(0)
    patches = [Patch((i, 1, i), rng.random((2, 3, 4), np.float32)) for i in range(3)]
    paths, weights, calls = [tmp_path / f"{i}.mha" for i in range(3)], [2.0, 0.0, 0.5], []
    files = [MapFile(path, {}) for path in paths]
    total = write_maps_and_sum(iter(patches), SMALL, files, weights, lambda: calls.append(1))
    maps = [sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in paths]
    assert np.array_equal(maps, [patch.expand(SMALL) for patch in patches])
    np.testing.assert_allclose(total.values_zyx, np.tensordot(weights, maps, 1), rtol=1e-6)
    assert len(calls) == 3


@pytest.mark.slow
def test_simpleitk_reads_a_stack_above_4_gib(tmp_path):
    grid = Grid((110, 450, 450), (1.0, 1.0, 3.0))
    rng = np.random.default_rng(0)
    patches = [Patch((2 * i, 7 * i, 400 - 8 * i), rng.random((10, 50, 50), np.float32)) for i in range(50)]
    write_stack(tmp_path / "stack.mha", grid, patches)
    image = sitk.ReadImage(tmp_path / "stack.mha")
    stack = sitk.GetArrayViewFromImage(image)
    assert stack.nbytes > 2**32
    assert all(np.array_equal(frame, patch.expand(grid)) for frame, patch in zip(stack, patches, strict=True))

    stream, body = zlib.decompressobj(), body_of(tmp_path / "stack.mha")  # zlib also verifies the checksum
    assert sum(len(stream.decompress(body[i : i + 2**14])) for i in range(0, len(body), 2**14)) == stack.nbytes
    assert stream.eof
