"""The page as a reader uses it. Every test also fails on any script error."""

import re
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import from_sitk, to_sitk
from beam3r.io.label_maps import LabelMap, Structure
from beam3r.plan.beams import PlannedBeam
from beam3r.report import Study, write_page, write_report

MARKUP = '</script><img src="mark.png"><b>côté $title &amp; <!--'
# The middle of the pixels that pass a test of r, g and b, as shares of the canvas.
CENTROID = """(() => {{
  const canvas = document.querySelector({selector!r}), {{ width, height }} = canvas;
  const data = canvas.getContext("2d").getImageData(0, 0, width, height).data;
  let x = 0, y = 0, count = 0;
  for (let n = 0; n < width * height; n++) {{
    const r = data[4 * n], g = data[4 * n + 1], b = data[4 * n + 2];
    if ({test}) x += (n % width) + 0.5, y += Math.floor(n / width) + 0.5, count++;
  }}
  return count ? [x / count / width, y / count / height] : null;
}})()"""
FIRST_CONTOUR, APERTURE = "r == 230 && g == 50 && b == 160", "r > b + 30 && g > b + 20"
UNDER_APERTURE = "r > g + 80 && b > g + 20"  # the first contour, also when the aperture tints it


def centroid(browser, selector, test):
    return browser.run(CENTROID.format(selector=selector, test=test))


def cursor_mm(browser):
    return [float(text.split()[2]) for text in browser.texts("#planes small")][::-1]


def readout_gy(browser, name="Dose"):
    return float(re.search(rf"{name} (\S+) Gy", browser.texts("#readout")[0])[1])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "côté gauche.html"


def test_planes_sliders_and_overlays_show_the_dose_where_it_is(browser, path, phantom, aim):
    turned = [from_sitk(sitk.DICOMOrient(to_sitk(image), "PIR")) for image in (phantom.ct, phantom.dose)]
    reference = Image(phantom.grid, phantom.dose.values_zyx - 0.2 * phantom.block)
    plan = [PlannedBeam("a", aim("photon", angle, tips_mm=(5, 35), pairs=range(40, 45))) for angle in (0, 180)]
    labels = Image(phantom.grid, phantom.block)
    write_page(path, Study(*turned, plan, labels, {1: "block"}, reference, gamma=None))
    browser.open(path)
    assert cursor_mm(browser) == [39, -29, 22.5]  # the hottest corner

    for plane, slice_number in ("sagittal", 30), ("coronal", 25), ("axial", 14):
        browser.set(f"#{plane} input", slice_number)
    assert phantom.block[(abs(np.stack([phantom.x, phantom.y, phantom.z], -1) - cursor_mm(browser)) < 0.1).all(-1)]
    assert readout_gy(browser) == pytest.approx(phantom.gy_at(*cursor_mm(browser)), abs=0.002)
    assert readout_gy(browser, "Difference") == pytest.approx(0.2, abs=0.002)
    assert re.fullmatch("0 HU .* block", browser.texts("#readout")[0])

    # The block is at the patient's left, back and head. Radiologists put those right, down or right, and up.
    browser.click("button[value=difference]")
    for plane, quadrant in ("axial", [1, 1]), ("coronal", [1, -1]), ("sagittal", [1, -1]):
        hot = centroid(browser, f"#{plane} canvas", "r > b + 80")
        assert np.sign(np.subtract(hot, 0.5)).tolist() == quadrant
        assert centroid(browser, f"#{plane} canvas", FIRST_CONTOUR) == pytest.approx(hot, abs=0.01)
    browser.click("#sagittal canvas", *hot)
    assert cursor_mm(browser)[1:] == pytest.approx([10, 12], abs=1.6)

    # From the front the aperture lies on the block. From behind the block changes sides, and the aperture does not.
    aperture, block = (centroid(browser, "#eye", test) for test in (APERTURE, UNDER_APERTURE))
    assert aperture == pytest.approx(block, abs=0.02) and block[0] > 0.55 and block[1] < 0.47
    browser.set("#field", 1)
    assert centroid(browser, "#eye", UNDER_APERTURE) == pytest.approx([1 - block[0], block[1]], abs=0.01)
    assert centroid(browser, "#eye", APERTURE) == pytest.approx(aperture, abs=0.01)

    # At 180 degrees the ray enters at the back, where the dose is lowest, and the curve's y runs down the screen.
    points = browser.run("document.querySelector('#depth polyline').getAttribute('points')").split()
    x, y = np.array([point.split(",") for point in points[10:-10]], float).T
    assert np.corrcoef(x, y)[0, 1] < -0.999

    assert len(browser.texts("#dvh polyline")) == 2
    browser.click("#dvh-table input")
    assert browser.texts("#dvh polyline") == [] and centroid(browser, "#axial canvas", FIRST_CONTOUR) is None
    assert browser.requests() == [path.as_uri()]


def test_overlapping_structures_and_a_partial_reference_are_shown_as_such(browser, path, phantom):
    masks = enumerate([("water", phantom.water), ("block", phantom.block), ("back", phantom.y > 20)], 1)
    labels = LabelMap([Structure(label, name, phantom.grid, np.flatnonzero(mask)) for label, (name, mask) in masks])
    front = Image(phantom.grid.crop((0, 0, 0), (20, 25, 50)), phantom.dose.values_zyx[:, :25] * 1.1)
    write_page(path, Study(phantom.ct, phantom.dose, labels=labels, reference=front, gamma=None))
    browser.open(path)
    for plane, slice_number in ("sagittal", 30), ("coronal", 22), ("axial", 14):
        browser.set(f"#{plane} input", slice_number)
    assert browser.texts("#readout")[0].endswith("water · block")
    assert readout_gy(browser, "Difference") == pytest.approx(-0.1 * phantom.gy_at(*cursor_mm(browser)), abs=0.002)
    browser.set("#coronal input", 27)
    assert re.search(r"Gy \(\S+ %\) · Off the reference's grid · water · block$", browser.texts("#readout")[0])
    rows = browser.texts("#dvh-table tr")
    assert "50 % is off the reference's grid" in rows[1] and rows[2].startswith("The part that both cover")
    assert "100 % is off the reference's grid" in rows[-1] and "n/a" in rows[-1]
    assert not re.search("NaN|undefined|Infinity", browser.run("document.querySelector('main').innerHTML"))


def test_names_stay_text_and_nothing_is_fetched(browser, path, phantom, aim):
    plan = [PlannedBeam(MARKUP, aim("photon", 0))]
    write_report(path, phantom.ct, phantom.dose, plan=plan, labels=phantom.labels, names={7: MARKUP}, title=MARKUP)
    browser.open(path)
    assert browser.texts("h1, head title") == [MARKUP, MARKUP]
    assert MARKUP in browser.texts("#dvh-table label") and MARKUP in browser.texts("#field-caption")[0]
    assert browser.texts("img, b") == []
    assert browser.requests() == [path.as_uri()]


def test_an_oblique_mr_with_spots_is_shown_in_patient_axes(browser, path, phantom, aim):
    turn = sitk.Euler3DTransform((0, 0, 0), 0.2, 0.1, 0.4)
    grid = Grid((40, 40, 40), (2.0, 2.0, 2.0), turn.TransformPoint((-39, -39, -39)), turn.GetMatrix())
    x, y, z = np.moveaxis(grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1)), -1, 0)
    mr, dose = Image(grid, 400 + 3 * x), Image(grid, phantom.gy_at(x, y, z))
    write_report(path, mr, dose, plan=[PlannedBeam("a", aim("proton", 90))])
    browser.open(path)
    browser.click("#coronal canvas", 0.55, 0.45)
    browser.click("#axial canvas", 0.55, 0.45)
    assert readout_gy(browser) == pytest.approx(phantom.gy_at(*cursor_mm(browser)), abs=0.003)
    signal = re.match(r"Signal (\S+)", browser.texts("#readout")[0])[1]
    assert float(signal) == pytest.approx(400 + 3 * cursor_mm(browser)[0], abs=2)


def test_a_turned_aperture_and_its_depth_dose_lie_where_the_beam_does(browser, path, phantom, aim):
    point = replace(aim("photon", 90, tips_mm=(10, 20), pairs=[41, 42]), collimator_deg=90, couch_deg=90)
    write_report(path, phantom.ct, phantom.dose, plan=[PlannedBeam("a", point)])
    browser.open(path)
    assert "Gantry 90° · Collimator 90° · Couch 90°" in browser.texts("#field-caption")[0]
    assert browser.run("openings(eye.field)[0]") == [[-5, 10], [-5, 20], [-10, 20], [-10, 10]]
    # From the feet, the view's right is posterior and its top is the patient's left.
    direction = np.array([15, -10, 1000]) / np.linalg.norm([15, -10, 1000])
    assert browser.run("rayThrough([-10, 15]).direction") == pytest.approx(direction)
    assert not re.search("NaN|undefined|Infinity", browser.run("document.querySelector('main').innerHTML"))


def test_no_dose_no_plan_and_one_slice_still_make_a_page(browser, path, phantom):
    grid = phantom.grid.crop((9, 0, 0), (1, 40, 50))
    nothing = Image(grid, np.zeros(grid.shape_zyx))
    ct, labels = (Image(grid, image.values_zyx[9:10]) for image in (phantom.ct, phantom.labels))
    write_page(path, Study(ct, nothing, labels=labels, reference=nothing, gamma=None))
    browser.open(path)
    assert browser.texts("#notes li") == ["The dose is zero everywhere."]
    assert not re.search("NaN|undefined|Infinity", browser.run("document.querySelector('main').innerHTML"))
