import re
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from scipy.spatial.transform import Rotation

import beam3r
from beam3r.cli import main
from beam3r.errors import InputError
from beam3r.io.dicom import kind_of, read_dataset, read_pixels
from beam3r.io.images import read_ct, read_image
from beam3r.io.plans import write_plan

ORIGIN_MM, SPACING_MM = np.array([-23.0, -30.5, -12.5]), np.array([2.0, 3.0, 2.5])
HU = np.pad(np.random.default_rng(0).integers(-100, 300, (8, 14, 18)), [(0, 0), (3, 3), (3, 3)], constant_values=-1000)
CLINICAL = Path(__file__).parents[3] / "shared/data/clinical"
SUPPORT = runpy.run_path(str(Path(__file__).parents[1] / "support/dicom_series.py"))


def write_series(folder, hu=HU, **options):
    return SUPPORT["write_series"](folder, hu, origin_mm=ORIGIN_MM, spacing_mm=SPACING_MM, **options)


def on_slice(which, **fields):
    return lambda header, index: header.update(fields if index == which else {})


def refusal(path, capfd, reader=read_ct):
    with pytest.raises(InputError) as caught:
        reader(path)
    assert str(caught.value).startswith(f"{path}: ") and "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
    return str(caught.value)


@pytest.mark.parametrize("seed", range(6))
def test_every_voxel_lies_where_the_standard_puts_it(tmp_path, seed):
    axes = Rotation.random(random_state=seed).as_matrix() * [1, 1, (-1) ** seed]
    write_series(tmp_path, axes=axes)
    image = beam3r.load_image(tmp_path)
    for z, y, x in np.random.default_rng(seed).integers(0, HU.shape, (30, 3)):
        point_mm = ORIGIN_MM + axes @ (SPACING_MM * [x, y, z])  # PS3.3 C.7.6.2.1.1
        index = image.TransformPhysicalPointToContinuousIndex(point_mm)
        np.testing.assert_allclose(index, np.rint(index), atol=1e-3)
        assert image[image.TransformPhysicalPointToIndex(point_mm)] == HU[z, y, x]


def test_it_agrees_with_itks_series_reader(tmp_path):
    axes = Rotation.from_euler("xz", [0.2, 0.4]).as_matrix()
    write_series(tmp_path, axes=axes, SpacingBetweenSlices=7)  # older ITK flips the series if this is negative
    theirs, ours = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path)), beam3r.load_image(tmp_path)
    assert ours.IsSameImageGeometryAs(theirs, 1e-4, 1e-5)
    assert np.array_equal(sitk.GetArrayFromImage(ours), sitk.GetArrayFromImage(theirs))


def own_rescale(header, index):
    header.RescaleSlope, header.RescaleIntercept = 0.5, 10 * index
    header.set_pixel_data((2 * (HU[index] - 10 * index)).astype("i2"), "MONOCHROME2", 16)


def twelve_bits(header, index):
    header.PixelData = (header.pixel_array | 0x8000).tobytes()  # old files keep overlays in the spare bits
    header.BitsStored, header.HighBit = 12, 11


STORAGE = {
    "own rescale": own_rescale,
    "12 bits": twelve_bits,
    "rle": lambda header, index: header.compress(uid.RLELossless),
    "implicit": lambda header, index: header.file_meta.update({"TransferSyntaxUID": uid.ImplicitVRLittleEndian}),
    "deflated": lambda header, _: header.file_meta.update({"TransferSyntaxUID": uid.DeflatedExplicitVRLittleEndian}),
    "spare bytes": lambda header, index: header.update({"PixelData": header.PixelData + b"\xff" * 32}),
    "spare rows": lambda header, index: header.update({"PixelData": header.PixelData + bytes(240)}),
    "a spare block": lambda header, index: header.update({"PixelData": header.PixelData.ljust(1024, b"\0")}),
    "said to be HU": lambda header, index: header.update({"RescaleType": ["HU", "US", "Hounsfield Units"][index % 3]}),
    "shown inverted": lambda header, index: header.update({"PhotometricInterpretation": "MONOCHROME1"}),
    "position in some slices": on_slice(2, PatientPosition=""),
    "no series": lambda header, index: header.pop("SeriesInstanceUID"),
    "few pixel fields": lambda header, _: [header.pop(key) for key in ("BitsStored", "HighBit", "SamplesPerPixel")],
    "a malformed field": lambda header, index: header.add_new("SliceThickness", "LO", "2,5 mm"),
    "no position": lambda header, index: header.pop("PatientPosition"),
    "padding said to be water": lambda header, index: header.add_new("PixelPaddingValue", "US", 1024),
}


@pytest.mark.parametrize("storage", STORAGE)
def test_storage_does_not_change_the_hu(tmp_path, storage):
    write_series(tmp_path, edit=STORAGE[storage])
    assert np.array_equal(read_ct(tmp_path).values_zyx, HU)


def bare(path, implicit=True, little_endian=True):
    header = pydicom.dcmread(path)
    header.PixelData = header.pixel_array.astype("<u2" if little_endian else ">u2").tobytes()
    header = pydicom.Dataset({element.tag: element for element in header})
    pydicom.dcmwrite(path, header, implicit_vr=implicit, little_endian=little_endian)
    return path.read_bytes()


FRAMING = {
    "bare": bare,
    "bare and explicit": lambda path: bare(path, implicit=False),
    "bare and big-endian": lambda path: bare(path, implicit=False, little_endian=False),
    "no file meta": lambda path: bytes(128) + b"DICM" + bare(path),
    "no preamble": lambda path: path.read_bytes()[128:],
    "no marker": lambda path: bytes(128) + path.read_bytes()[132:],
    "neither": lambda path: path.read_bytes()[132:],
}


@pytest.mark.parametrize("framing", FRAMING)
def test_dicom_is_known_by_its_content(tmp_path, framing):
    hu = np.repeat(np.repeat(HU[:3], 10, 1), 10, 2)  # large enough for the pixels to be read late
    for path in write_series(tmp_path, hu):
        path.write_bytes(FRAMING[framing](path))
    assert kind_of(path) == uid.CTImageStorage
    assert np.array_equal(read_ct(tmp_path).values_zyx, hu)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_not_dicom(tmp_path, encoding):
    (path := tmp_path / "plan.dcm").write_text('\t{"notes": "DICM 1.2.840.10008.5.1.4.1.1.481.5"}', encoding)
    assert kind_of(path) is None


def test_a_plan_of_a_private_class_is_a_plan(tmp_path):
    (path,) = write_series(tmp_path, HU[:1], SOPClassUID="1.2.246.352.70.1.70", Modality="RTPLAN")
    assert kind_of(path) == uid.RTPlanStorage


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_lossless_jpeg_is_read_and_refused_when_cut(tmp_path, capfd, compressor):
    for path in (paths := write_series(tmp_path)):
        writer, plane = sitk.ImageFileWriter(), sitk.ReadImage(path, imageIO="GDCMImageIO")
        writer.KeepOriginalImageUIDOn()
        writer.SetImageIO("GDCMImageIO")
        writer.SetFileName(f"{path}.dcm")
        writer.SetCompressor(compressor)
        writer.UseCompressionOn()
        writer.Execute(sitk.Cast(plane, sitk.sitkInt16))
        header, packed = pydicom.dcmread(path), pydicom.dcmread(f"{path}.dcm")
        path.with_suffix(".dcm").unlink()
        header.update(packed.group_dataset(0x28))
        header["PixelData"], header.file_meta.TransferSyntaxUID = (
            packed["PixelData"],
            packed.file_meta.TransferSyntaxUID,
        )
        assert header.file_meta.TransferSyntaxUID.is_compressed
        header.PixelSpacing = SPACING_MM[1::-1].tolist()
        header.save_as(path)
    assert np.array_equal(read_ct(tmp_path).values_zyx, HU)
    paths[2].write_bytes(paths[2].read_bytes()[:-60])
    assert "truncated" in refusal(tmp_path, capfd)


@pytest.mark.parametrize("declared", [("US", 63536), ("SS", -2000)])
def test_unsigned_padding_is_not_metal(tmp_path, declared):
    padded = np.where(HU == -1000, 63536 - 1024, HU)
    write_series(tmp_path, padded, edit=lambda header, index: header.add_new("PixelPaddingValue", *declared))
    assert np.array_equal(read_ct(tmp_path).values_zyx, np.where(HU == -1000, -1024, HU))


def test_positions_rounded_to_one_decimal_are_even(tmp_path):
    def rounded(header, index):
        header.ImagePositionPatient = [0, 0, round(0.625 * index, 1)]

    write_series(tmp_path, edit=rounded)
    assert read_ct(tmp_path).grid.spacing_xyz_mm[2] == pytest.approx(0.625, abs=0.01)


def test_the_rest_of_an_export_is_passed_over(tmp_path):
    write_series(folder := tmp_path / "côté gauche")
    others = {"RS": {"SOPClassUID": uid.RTStructureSetStorage}, "scout": {"ImageType": ["ORIGINAL", "", "LOCALIZER"]}}
    for name, fields in others.items():
        write_series(tmp_path / name, HU[:1], SeriesInstanceUID="1.2.9", **fields)[0].rename(folder / f"{name}.dcm")
    for name in "LICENSE", "Thumbs.db", "._IM1", "notes.txt":
        (folder / name).write_text("no image")
    (folder / "older").mkdir()
    assert np.array_equal(read_ct(folder).values_zyx, HU)


SAGITTAL = {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "ImageType": ["DERIVED", "SECONDARY", "REFORMATTED"]}
SCREENSHOT = {"ImageOrientationPatient": None, "ImagePositionPatient": None, "SeriesInstanceUID": "1.2.9"}


@pytest.mark.parametrize("fields", [SAGITTAL, SAGITTAL | {"SeriesInstanceUID": "1.2.9"}, SCREENSHOT])
@pytest.mark.parametrize("name", ["A", "Z"])
def test_a_picture_outside_the_stack_need_not_say_so(tmp_path, fields, name):
    write_series(tmp_path)
    write_series(tmp_path / "odd", HU[:1, :9], **fields)[0].rename(tmp_path / name)
    assert np.array_equal(read_ct(tmp_path).values_zyx, HU)


def test_the_odd_slice_is_blamed_even_if_it_comes_first(tmp_path, capfd):
    write_series(tmp_path, edit=on_slice(3, PixelSpacing=[3, 2.1]))[3].rename(tmp_path / "A")
    assert "A: PixelSpacing: differs" in refusal(tmp_path, capfd)


def group(**sequences):
    item = pydicom.Dataset()
    for sequence, fields in sequences.items():
        setattr(item, sequence, [pydicom.Dataset()])
        item[sequence][0].update(fields)
    return item


def test_an_enhanced_ct_is_read_from_its_file_or_its_folder(tmp_path):
    order = [3, 0, 7, 1, 2, 6, 5, 4]

    def enhance(header, _):
        header.SOPClassUID = uid.EnhancedCTImageStorage
        header.set_pixel_data(np.array([HU[z] + 1024 + z for z in order], "u2"), "MONOCHROME2", 16)
        shared = {"PixelMeasuresSequence": "PixelSpacing", "PlaneOrientationSequence": "ImageOrientationPatient"}
        header.SharedFunctionalGroupsSequence = [group(**{s: {k: header.pop(k).value} for s, k in shared.items()})]
        del header.ImagePositionPatient, header.RescaleSlope, header.RescaleIntercept
        header.PerFrameFunctionalGroupsSequence = [
            group(
                PlanePositionSequence={"ImagePositionPatient": [-23, -30.5, -12.5 + 2.5 * z]},
                PixelValueTransformationSequence={"RescaleSlope": 1, "RescaleIntercept": -1024 - z},
            )
            for z in order
        ]

    for path in *write_series(tmp_path, HU[:1], edit=enhance), tmp_path:
        image = read_ct(path)
        assert np.array_equal(image.values_zyx, HU)
        assert image.grid.to_mm((1, 1, 7)).tolist() == [-21, -27.5, 5]


@pytest.mark.skipif(not CLINICAL.is_dir(), reason="needs the clinical data")
def test_a_real_enhanced_ct_is_read_but_blood_flow_is_no_ct(tmp_path, capfd):
    with tarfile.open(CLINICAL / "geometry.tar.xz") as archive:
        (member,) = (name for name in archive.getnames() if name.endswith("eCT_Supplemental.dcm"))
        (path := tmp_path / "perfusion").write_bytes(archive.extractfile(member).read())
    image = read_image(path)
    # The file's rows run to the right, so its normal points to the feet and its second frame comes first.
    assert image.grid.to_mm((0, 0, 0)).tolist() == [99.5, -301.5, -149]
    np.testing.assert_allclose(image.grid.to_mm((100, 100, 1)), [99.5 - 38.8672, -301.5 + 38.8672, -159])
    assert np.array_equal(image.values_zyx[::-1], pydicom.dcmread(path).pixel_array - 1024.0)
    assert "expected CT, got a map in ml/100ml/s" in refusal(path, capfd)


def tilted(header, index):
    header.ImagePositionPatient[1] += index


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (on_slice(3, SeriesInstanceUID="1.2.9"), "mixes 2 series"),
        (on_slice(3, FrameOfReferenceUID="1.2.9"), "FrameOfReferenceUID: differs"),
        (on_slice(3, PixelSpacing=[3, 2.1]), "PixelSpacing: differs"),
        (on_slice(3, ImageOrientationPatient=[0, 1, 0, 1, 0, 0]), "ImageOrientationPatient: differs"),
        (on_slice(3, ImagePositionPatient=ORIGIN_MM.tolist()), "duplicates"),
        (on_slice(3, ImagePositionPatient=None), "ImagePositionPatient: missing"),
        (on_slice(7, ImagePositionPatient=[-23, -30.5, 6]), "3.5 mm apart, and most slices 2.5 mm"),
        (on_slice(3, RescaleIntercept=None), "RescaleIntercept: missing"),
        (on_slice(3, RescaleSlope=0), "RescaleSlope"),
        (on_slice(3, PhotometricInterpretation="RGB"), "PhotometricInterpretation"),
        (tilted, "gantry tilt"),
        (lambda header, _: header.update({"RescaleIntercept": 0}), "never rescaled"),
        (lambda header, _: header.update({"Rows": 60000, "Columns": 60000}), "limit of 268,435,456 voxels"),
        (lambda header, _: header.update({"Rows": 10}), "PixelData: holds"),
        (lambda header, _: header.update({"ImageOrientationPatient": [1, 0, 0] * 2}), "perpendicular"),
        (lambda header, _: header.update({"SOPClassUID": uid.MRImageStorage}), "Modality: expected CT, got MR"),
        (lambda header, _: header.update({"SOPClassUID": uid.PositronEmissionTomographyImageStorage}), "only Positron"),
        (on_slice(3, NumberOfFrames=2), "describes 0 of 2 frames"),
        (on_slice(7, ImagePositionPatient=None, ImageOrientationPatient=None), "ImagePositionPatient: missing"),
        *((on_slice(3, RescaleType=units), f"(HU), got '{units}'") for units in ("MGML", "EDW", "Z_EFF", "HU_MOD")),
    ],
)
def test_an_unusable_series_is_refused(tmp_path, capfd, edit, cause):
    write_series(tmp_path, edit=edit)
    assert cause in refusal(tmp_path, capfd)


@pytest.mark.parametrize("position", ["LFP", "AFDR", "SITTING"])
def test_other_patient_positions_are_refused_by_name(tmp_path, capfd, position):
    write_series(tmp_path, PatientPosition=position)
    assert re.search(f"PatientPosition: expected one of HFS, .*, got '{position}'", refusal(tmp_path, capfd))


def test_slices_of_two_positions_are_refused(tmp_path, capfd):
    write_series(tmp_path, edit=on_slice(2, PatientPosition="FFS"))
    assert "PatientPosition: the slices disagree" in refusal(tmp_path, capfd)


def test_a_wrong_width_is_not_taken_for_padding(tmp_path, capfd):
    write_series(tmp_path, np.where(HU == -1000, -1024, HU), edit=lambda header, _: header.update({"Columns": 22}))
    assert "PixelData: holds 960 bytes" in refusal(tmp_path, capfd)  # although the 80 spare ones are all zero


def test_pydicoms_padded_slice_has_the_pixels_of_its_plain_one():
    folder = Path(pydicom.__file__).parent / "data/test_files"
    found = read_pixels(read_dataset(folder / "MR_small_padded.dcm"))
    assert np.array_equal(found[0], pydicom.dcmread(folder / "MR_small.dcm").pixel_array)


def test_a_missing_slice_is_located(tmp_path, capfd):
    paths = write_series(tmp_path)
    paths[4].unlink()
    assert f"{paths[3].name} and {paths[5].name} are 5 mm apart" in refusal(tmp_path, capfd)
    for path in paths[1:]:
        path.unlink(missing_ok=True)
    assert "the only slice" in refusal(tmp_path, capfd)
    assert "give its folder" in refusal(paths[0], capfd)
    assert "give its folder" in refusal(paths[0].rename(tmp_path / "slice.dcm"), capfd)


def test_an_end_slice_cut_anywhere_is_refused_and_not_dropped(tmp_path, capfd):
    last = write_series(tmp_path, HU[:3])[-1]
    whole = last.read_bytes()
    for kept in [*range(0, len(whole) - HU[0].size * 2, 7), len(whole) - 100, len(whole) - 1]:
        last.write_bytes(whole[:kept])
        assert last.name in refusal(tmp_path, capfd), kept


@pytest.fixture
def study(tmp_path, aim):
    write_series(tmp_path / "ct")
    write_plan(tmp_path / "plan.json", [aim("proton", 30, (0.0, 0.0, -4.0), energy_mev=50.0)])
    return tmp_path


def read_with_itk(path):
    """ITK leaves an RTDOSE's scaling to its caller."""
    stored = sitk.ReadImage(path)
    return sitk.Cast(stored, sitk.sitkFloat64) * float(stored.GetMetaData("3004|000e"))


def command(*arguments):
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, arguments)))
    return caught.value.code


def test_rtdose_is_read_back_by_pydicom_itk_and_dicompyler(study, monkeypatch):
    ct = sitk.GetImageFromArray(HU.astype("i2"))
    ct.SetOrigin(ORIGIN_MM)
    ct.SetSpacing(SPACING_MM)
    expected = sitk.GetArrayFromImage(beam3r.DoseCalculator(ct).dose(study / "plan.json"))
    close = {"atol": 1e-6 * expected.max(), "rtol": 0}
    assert expected.max() > 0
    path = study / "ct/dose.dcm"
    for _ in range(2):  # the second run finds a dose among the slices
        assert command("dose", study / "ct", study / "plan.json", "-o", path) == 0

    dose = pydicom.dcmread(path)
    assert (dose.SOPClassUID, dose.Modality, dose.DoseUnits) == (uid.RTDoseStorage, "RTDOSE", "GY")
    assert (dose.FrameOfReferenceUID, dose.StudyInstanceUID) == ("1.2.3.3", "1.2.3.1")
    assert (dose.PatientName, dose.PatientID, dose.PatientSex) == ("Fantôme^Eau", "QA-7", "")
    assert dose.SeriesInstanceUID != "1.2.3.2"
    np.testing.assert_allclose(dose.pixel_array * float(dose.DoseGridScaling), expected, **close)
    for image in read_with_itk(path), beam3r.load_image(path):
        assert image.IsSameImageGeometryAs(ct)
        np.testing.assert_allclose(sitk.GetArrayFromImage(image), expected, **close)

    monkeypatch.setattr("pydicom.dicomio.read_file", pydicom.dcmread, raising=False)  # its name before pydicom 3
    from dicompylercore.dicomparser import DicomParser

    parser = DicomParser(str(path))
    data = parser.GetDoseData()
    assert parser.GetSOPClassUID() == "rtdose"
    np.testing.assert_allclose(data["lut"][0], -23 + 2 * np.arange(24))
    np.testing.assert_allclose(data["lut"][1], -30.5 + 3 * np.arange(20))
    np.testing.assert_allclose(parser.GetDoseGrid(-5.0) * float(data["dosegridscaling"]), expected[3], **close)


@pytest.mark.parametrize(("seed", "peak_gy"), [(0, 70), (1, 1e-7), (2, 0)])
def test_rtdose_keeps_any_orientation_and_level(tmp_path, seed, peak_gy):
    write_series(tmp_path / "ct", axes=Rotation.random(random_state=seed).as_matrix())
    ct, values = beam3r.load_image(tmp_path / "ct"), np.random.default_rng(seed).uniform(0, peak_gy, HU.shape)
    dose = sitk.GetImageFromArray(values)
    dose.CopyInformation(ct)
    beam3r.save_image(dose, tmp_path / "dose.dcm", series=tmp_path / "ct")
    for found in read_with_itk(tmp_path / "dose.dcm"), beam3r.load_image(tmp_path / "dose.dcm"):
        assert found.IsSameImageGeometryAs(ct, 1e-4, 1e-5)
        np.testing.assert_allclose(sitk.GetArrayFromImage(found), values, atol=2e-7 * peak_gy)


def test_an_rtdose_that_would_mislead_or_destroy_is_refused(study, capfd):
    ct, path = beam3r.load_image(study / "ct"), study / "dose.dcm"
    (first := study / "ct/IM0").rename(first := first.with_suffix(".dcm"))
    write_series(study / "bare", FrameOfReferenceUID=None)
    for image, output, series, cause in [
        (sitk.Abs(ct), path, None, "from a DICOM series"),
        (sitk.Abs(ct)[1:], path, study / "ct", "size: expected"),
        (sitk.Abs(ct), path, study / "bare", "FrameOfReferenceUID: missing"),
        (sitk.Abs(ct), first, study / "ct", "would overwrite an input"),
        (ct, path, study / "ct", "negative dose"),
    ]:
        with pytest.raises(InputError, match=cause):
            beam3r.save_image(image, output, series=series)
    assert not path.exists()

    beam3r.save_image(sitk.Abs(ct), path, series=study / "ct")
    assert "Modality: expected CT, got RTDOSE" in refusal(path, capfd)
    resource = pytest.importorskip("resource")
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"File too large: '.*dose\.dcm'$"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            beam3r.save_image(sitk.Abs(ct), path, series=study / "ct")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == whole
    path.write_bytes(whole[:-9])
    assert "truncated" in refusal(path, capfd, read_image)


def test_the_modality_is_kept_and_the_patient_is_not(study):
    write_series(study / "mr", SOPClassUID=uid.MRImageStorage, Modality="MR")  # its values would pass for HU
    with pytest.raises(InputError, match="Modality: expected CT, got MR"):
        beam3r.DoseCalculator(beam3r.load_image(study / "mr"))
    with pytest.raises(InputError, match="Modality: expected MR, got CT"):
        beam3r.DoseCalculator(study / "ct", modality="mr")
    sitk.WriteImage(beam3r.load_image(study / "ct"), study / "ct.nrrd")
    assert not any(text in (study / "ct.nrrd").read_bytes() for text in (b"QA-7", b"Eau", b"1.2.3"))
