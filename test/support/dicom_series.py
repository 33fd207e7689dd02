"""Writes a DICOM CT series for tests, with pydicom alone."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid


def write_series(folder, hu, *, origin_mm, spacing_mm, axes=None, edit=lambda header, index: None, **fields):
    """Slice k lies at origin + k steps along the third column of `axes`. Names and numbers say nothing of the order."""
    axes = np.eye(3) if axes is None else axes
    folder.mkdir(exist_ok=True)
    paths = [folder / f"IM{number}" for number in np.random.default_rng(1).permutation(len(hu))]
    for index, (plane, path) in enumerate(zip(hu, paths, strict=True)):
        header = Dataset()
        header.file_meta = FileMetaDataset()
        header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        header.update(
            {
                "SpecificCharacterSet": "ISO_IR 100",
                "SOPClassUID": uid.CTImageStorage,
                "SOPInstanceUID": f"1.2.3.4.{index}",
                "Modality": "CT",
                "PatientName": "Fantôme^Eau",
                "PatientID": "QA-7",
                "StudyInstanceUID": "1.2.3.1",
                "SeriesInstanceUID": "1.2.3.2",
                "FrameOfReferenceUID": "1.2.3.3",
                "PatientPosition": "HFS",
                "InstanceNumber": 1,
                "SliceThickness": 9,
                "SpacingBetweenSlices": -7,
                "ImagePositionPatient": (origin_mm + index * spacing_mm[2] * axes[:, 2]).round(4).tolist(),
                "ImageOrientationPatient": axes.T[:2].round(8).ravel().tolist(),
                "PixelSpacing": [spacing_mm[1], spacing_mm[0]],
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
            }
            | fields
        )
        header.set_pixel_data((plane + 1024).astype("u2"), "MONOCHROME2", 16, generate_instance_uid=False)
        edit(header, index)
        header.save_as(path, enforce_file_format=True)
    return paths
