"""Make the sample cases from the LIDC-IDRI-0001 CT: python test/cases/make_cases.py CT.mha

The grids have the challenge's spacings. The plans are invented, and aim at a point in the left lung.
"""

import json
import math
import runpy
import sys
import uuid
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

CASES = Path(__file__).parent
AIR_HU = -1024
HU_STEP = 8  # rounding keeps the files small
MR_FAT_LEVEL = 48  # so does a coarse scale
MR_LENGTH_MM = {"photon": 88, "proton": 42}
ENERGIES_MEV = [(97.5459, 108.4082), (97.5459, 106.3045), (83.1266, 92.9319)]  # rows of the machine's table


def reduce_ct(ct, spacing_mm, length_mm, centre_z_mm):
    """A slab of the CT with everything outside the body set to air, as in the challenge's images."""
    size = [int(n * old / new) for n, old, new in zip(ct.GetSize(), ct.GetSpacing(), spacing_mm, strict=True)]
    size[2] = round(length_mm / spacing_mm[2])
    origin = (*np.round(ct.GetOrigin()[:2]), centre_z_mm - length_mm / 2)
    smooth = sitk.SmoothingRecursiveGaussian(sitk.Cast(ct, sitk.sitkFloat32), 1.0)
    slab = sitk.Resample(smooth, size, sitk.Transform(), sitk.sitkLinear, origin, spacing_mm, defaultPixelValue=AIR_HU)
    hu = sitk.GetArrayFromImage(slab)
    parts, _ = ndimage.label(ndimage.binary_opening(hu > -500, np.ones((1, 5, 5))))
    largest = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    body = np.array([ndimage.binary_fill_holes(plane) for plane in largest])
    rounded = np.maximum(np.round(hu / HU_STEP) * HU_STEP, AIR_HU + HU_STEP)
    result = sitk.GetImageFromArray(np.where(body, rounded, AIR_HU).astype(np.int16))
    result.CopyInformation(slab)
    return result


def simulated_mr(ct, length_mm):
    """The middle of the CT as a masked 0.35 T balanced SSFP image."""
    spare = (ct.GetDepth() - round(length_mm / ct.GetSpacing()[2])) // 2
    slab = ct[:, :, spare:-spare]
    simulate = runpy.run_path(CASES.parent / "support/bssfp.py")["simulate"]
    signal = simulate(sitk.GetArrayFromImage(slab), slab.GetSpacing(), noise=0.02)
    mr = sitk.GetImageFromArray(np.ceil(MR_FAT_LEVEL * signal).astype(np.uint8))
    mr.CopyInformation(slab)
    return mr


def photon_beams(isocenter_mm):
    """One arc of twelve elliptical apertures that change shape as the gantry turns."""
    points = []
    for index, gantry_deg in enumerate(range(-180, 180, 30)):
        angle = math.radians(gantry_deg)
        leaf_mm = np.arange(-197.5, 200, 5)
        half_mm = (30 + 8 * math.cos(2 * angle)) * np.sqrt(np.clip(1 - (leaf_mm / 32) ** 2, 0, None))
        middle_mm = (half_mm > 0) * leaf_mm * 0.25 * math.sin(angle)
        left, right = np.round([middle_mm - half_mm, middle_mm + half_mm]).astype(int).tolist()
        points.append({"cp_idx": index, "gantry_angle": gantry_deg, "mlc_left_int_mm": left, "mlc_right_int_mm": right})
    arc = {"beam_idx": 0, "SAD": 1000, "iso_center": isocenter_mm, "num_mlc_leaf_pairs": 80, "control_points": points}
    return [arc]


def proton_beams(isocenter_mm):
    """Three fields of six rays, with two energies on each."""
    beams = []
    for b, gantry_deg in enumerate([40.0, 90.0, 150.0]):
        sin, cos = math.sin(math.radians(gantry_deg)), math.cos(math.radians(gantry_deg))
        rays = []
        for r, (side_mm, z_mm) in enumerate((side, z) for z in (-5, 5) for side in (-10, 0, 10)):
            target = np.add(isocenter_mm, [side_mm * cos, side_mm * sin, z_mm])
            source = target + np.array([1000 * sin, -1000 * cos, 0])
            ends = {"ray_source": source.round(4).tolist(), "ray_target": target.round(4).tolist()}
            beamlets = [{"beamlet_idx": i, "energy": energy} for i, energy in enumerate(ENERGIES_MEV[b])]
            rays.append({"ray_idx": r, **ends, "beamlets": beamlets})
        beams.append({"beam_idx": b, "gantry_angle": gantry_deg, "rays": rays})
    return beams


def as_metadata(beams, cutoff_gy, per_stack):
    """A plan as the platform sends it: no indices, but an identifier and an output for each map."""
    beams = json.loads(json.dumps(beams), object_hook=lambda o: {k: v for k, v in o.items() if not k.endswith("_idx")})
    maps = [("cp_uuid", point) for beam in beams for point in beam.get("control_points", [])]
    maps += [("beamlet_uuid", each) for beam in beams for ray in beam.get("rays", []) for each in ray["beamlets"]]
    for index, (key, entry) in enumerate(maps):
        entry[key] = str(uuid.UUID(int=index + 1, version=5))
        slot, frame = divmod(index, per_stack)
        cutoff = float(f"{cutoff_gy * (1 + index / 100):.4g}")
        entry["output_info"] = {"output_file_idx": slot, "idx_in_output": frame, "minimum_cutoff": cutoff}
    return [{"image_file_idx": 0, "anatomical_region": "thoracic", "beams": beams}]


def write_job(particle, modality, image, name, metadata):
    case = CASES / f"{particle}-{modality}"
    for socket in range(1, 11):
        folder = case / "images" / f"radiation-dose-calculation-source-{modality}-image-{socket}"
        folder.mkdir(parents=True, exist_ok=True)
        if socket == 1:
            sitk.WriteImage(image, folder / name, useCompression=True, compressionLevel=9)
        else:
            sitk.WriteImage(sitk.Image(1, 1, sitk.sitkFloat64), folder / "unused.mha")
    (case / f"stacked-{particle}-beam-level-metadata.json").write_text(json.dumps(metadata) + "\n")


def write_case(particle, ct, beams, cutoff_gy, per_stack):
    metadata = as_metadata(beams, cutoff_gy, per_stack)
    write_job(particle, "ct", ct, "ct.mha", metadata)
    write_job(particle, "mri", simulated_mr(ct, MR_LENGTH_MM[particle]), "simulated-mr.mha", metadata)
    (CASES / f"{particle}-plan.json").write_text(json.dumps({"beams": beams}) + "\n")


def main(ct_path):
    ct = sitk.ReadImage(ct_path)
    middle_mm = ct.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in ct.GetSize()])
    isocenter_mm = np.round(np.add(middle_mm, [45, 35, 40])).tolist()
    write_case("photon", reduce_ct(ct, (2, 2, 2), 160, isocenter_mm[2]), photon_beams(isocenter_mm), 3e-7, 5)
    write_case("proton", reduce_ct(ct, (1, 1, 3), 72, isocenter_mm[2]), proton_beams(isocenter_mm), 1e-6, 10)


if __name__ == "__main__":
    main(sys.argv[1])
