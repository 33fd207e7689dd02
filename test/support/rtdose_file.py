"""Writes a DICOM RT Dose for tests, with pydicom alone. It belongs to the patient of `dicom_series`."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid


def write_rtdose(path, dose_gy, origin_mm, spacing_mm, **fields):
    """A field that is given as None is left out."""
    dose = Dataset()
    dose.file_meta = FileMetaDataset()
    dose.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    scaling = f"{dose_gy.max() / 1e9:.8e}"
    defaults = {
        "SOPClassUID": uid.RTDoseStorage,
        "SOPInstanceUID": "1.2.3.5",
        "Modality": "RTDOSE",
        "PatientID": "QA-7",
        "FrameOfReferenceUID": "1.2.3.3",
        "ImagePositionPatient": list(origin_mm),
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [spacing_mm[1], spacing_mm[0]],
        "GridFrameOffsetVector": (spacing_mm[2] * np.arange(len(dose_gy))).round(4).tolist(),
        **dict(zip(("NumberOfFrames", "Rows", "Columns"), dose_gy.shape, strict=True)),
        **{"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "PixelRepresentation": 0},
        **{"BitsAllocated": 32, "BitsStored": 32, "HighBit": 31},
        **{"DoseUnits": "GY", "DoseType": "PHYSICAL", "DoseSummationType": "PLAN", "DoseGridScaling": scaling},
        "PixelData": np.rint(dose_gy / np.float64(scaling)).astype("<u4").tobytes(),
    }
    dose.update({keyword: value for keyword, value in (defaults | fields).items() if value is not None})
    dose.save_as(path, enforce_file_format=True)
    return path
