"""Check a job's output against the DoseRAD2026 contract: python test/support/validate_output.py INPUT OUTPUT

This uses SimpleITK and zlib, and nothing of BEAM3R. It holds one map at a time, so it also suits full-size jobs.
"""

import json
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import SimpleITK as sitk

WHOLE_READ_BYTES = 2**28  # stacks up to this size are also read by SimpleITK, as the platform reads them


class Invalid(Exception):
    pass


def require(condition, path, rule):
    if not condition:
        raise Invalid(f"{path}: {rule}")


def read_information(path):
    require(path.is_file(), path, "is missing")
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def requested_maps(input_dir):
    """{slot: {frame: (image index, cutoff)}}"""
    (path,) = input_dir.glob("stacked-*-beam-level-metadata.json")
    slots = defaultdict(dict)
    for image in json.loads(path.read_bytes()):
        for beam in image["beams"]:
            for entry in beam.get("control_points") or [b for ray in beam.get("rays", []) for b in ray["beamlets"]]:
                info = entry["output_info"]
                slots[info["output_file_idx"]][info["idx_in_output"]] = image["image_file_idx"], info["minimum_cutoff"]
    return slots


def read_maps(path, shape_zyx, count):
    """The maps of a stack. SimpleITK passes over a cut stream or a wrong checksum; zlib does not."""
    with path.open("rb") as file:
        header = {}
        while "ElementDataFile" not in header:
            key, value = file.readline().decode().split("=")
            header[key.strip()] = value.strip()
        require(header.get("CompressedData") == "True", path, "is not compressed")
        stated = int(header.get("CompressedDataSize", -1))
        require(stated == path.stat().st_size - file.tell(), path, "CompressedDataSize is not the stream's length")
        stream, size = zlib.decompressobj(), 4 * int(np.prod(shape_zyx))
        try:
            for _ in range(count):
                data = bytearray()
                while len(data) < size:
                    source = stream.unconsumed_tail or file.read(2**20)
                    data += (piece := stream.decompress(source, size - len(data)))
                    require(source or piece, path, "ends early")
                yield np.frombuffer(data, "<f4").reshape(shape_zyx)
            surplus = stream.decompress(stream.unconsumed_tail + file.read())
        except zlib.error as error:
            raise Invalid(f"{path}: {error}") from error
        require(stream.eof and not surplus and not stream.unused_data, path, "is not exactly one zlib stream")


def check_geometry(path, found, source):
    n = found.GetDimension()
    require(found.GetPixelID() == sitk.sitkFloat32, path, "is not scalar float32")
    require(found.GetSize()[:3] == source.GetSize(), path, "size differs from the image's")
    require(found.GetSpacing()[:3] == source.GetSpacing(), path, "spacing differs from the image's")
    require(found.GetOrigin()[:3] == source.GetOrigin(), path, "origin differs from the image's")
    direction = np.reshape(found.GetDirection(), (n, n))[:3, :3].ravel()
    require(np.allclose(direction, source.GetDirection(), rtol=0, atol=1e-12), path, "direction differs")


def check_stack(path, requests, source, total_zyx):
    """Adds the stack to `total_zyx`, and returns the peak of each map."""
    stack = read_information(path)
    require(stack.GetSize()[3:] == (len(requests),), path, f"is not a 4D stack of {len(requests)} maps")
    check_geometry(path, stack, source)
    small = 4 * np.prod(stack.GetSize()) <= WHOLE_READ_BYTES
    whole = sitk.GetArrayFromImage(stack.Execute()) if small else None
    peaks_gy = []
    for frame, values in enumerate(read_maps(path, total_zyx.shape, len(requests))):
        touched = values != 0
        dose = values[touched].astype(np.float64)
        require(np.isfinite(dose).all(), path, f"map {frame} holds NaN or infinity")
        require((dose > requests[frame][1]).all(), path, f"map {frame} holds values at or below its cutoff")
        require(not small or np.array_equal(whole[frame], values), path, f"SimpleITK reads map {frame} differently")
        total_zyx[touched] += dose
        peaks_gy.append(dose.max(initial=0))
    return peaks_gy


def validate(input_dir, output_dir, summed=True):
    """Raises Invalid, or returns the peak of every map in Gy."""
    slots = requested_maps(input_dir)
    stacks = [output_dir / f"images/stacked-radiation-dose-map-{slot + 1}/output.mha" for slot in range(10)]
    expected, peaks_gy = set(stacks), []
    for slot in set(range(10)) - slots.keys():
        require(read_information(stacks[slot]).GetSize() == (1, 1, 1, 1), stacks[slot], "is not a placeholder")
        require(not np.any(list(read_maps(stacks[slot], (1, 1, 1), 1))), stacks[slot], "is not zero")
    for index in sorted({requests[0][0] for requests in slots.values()}):
        (image_path,) = input_dir.glob(f"images/*-image-{index + 1}/*.mha")
        source = read_information(image_path)
        total_zyx = np.zeros(source.GetSize()[::-1])
        for slot, requests in sorted(slots.items()):
            if requests[0][0] == index:
                peaks_gy += check_stack(stacks[slot], requests, source, total_zyx)
        if summed:
            expected.add(path := output_dir / f"summed-dose/image-{index + 1}.mha")
            check_geometry(path, found := read_information(path), source)
            # The sum is accumulated in float32.
            agrees = np.allclose(sitk.GetArrayFromImage(found.Execute()), total_zyx, rtol=1e-5, atol=0)
            require(agrees, path, "is not the sum of the image's maps")
    for path in output_dir.rglob("*"):
        require(path.is_dir() or path in expected, path, "does not belong to this job")
    return peaks_gy


if __name__ == "__main__":
    input_dir, output_dir = map(Path, sys.argv[1:])
    try:
        peaks_gy = validate(input_dir, output_dir, summed=any(output_dir.glob("summed-dose/*")))
    except Invalid as error:
        sys.exit(f"invalid: {error}")
    print(f"valid: {len(peaks_gy)} maps, peaks from {min(peaks_gy):.3g} to {max(peaks_gy):.3g} Gy")
