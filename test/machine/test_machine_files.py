import json
from dataclasses import replace

import numpy as np
import pytest

import beam3r
from beam3r.cli import main
from beam3r.errors import InputError
from beam3r.io.machines import write_machine
from beam3r.machine import challenge_machine

PHOTON, PROTON = {"base": "doserad2026-photon"}, {"base": "doserad2026-proton"}


def load(tmp_path, settings):
    (path := tmp_path / "mine.json").write_text(json.dumps(settings))
    return beam3r.load_machine(path)


def test_a_file_inherits_everything_else_from_its_base(tmp_path):
    machine = load(tmp_path, PROTON | {"air_scatter_share": 1, "notes": ["anything"]})
    assert machine == replace(challenge_machine("proton"), name="mine", air_scatter_share=1.0)


def test_the_challenges_machines_have_air():
    photon, proton = map(beam3r.load_machine, ["doserad2026-photon", "doserad2026-proton"])
    assert (photon.upstream_air, photon.field_z_tesla) == (True, 0.35)
    assert (proton.upstream_air, proton.air_scatter_share) == (True, 0.6)


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_a_written_machine_needs_no_base(tmp_path, particle):
    write_machine(tmp_path / "other.json", challenge_machine(particle))
    assert "base" not in json.loads((tmp_path / "other.json").read_text())
    assert beam3r.load_machine(tmp_path / "other.json") == challenge_machine(particle)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ([], "expected a JSON object"),
        ({"particle": "photon"}, "format_version: missing"),
        (PHOTON | {"format_version": 2}, "format_version: this release reads version 1, got 2"),
        ({"format_version": 1}, "particle: expected photon or proton"),
        ({"format_version": 1, "particle": "photon"}, "sad_mm: missing"),
        ({"base": ["x"]}, "base: expected one of doserad2026-photon"),
        (PHOTON | {"particle": "proton"}, "particle: doserad2026-photon is a photon machine"),
        (PHOTON | {"field_tesla": 0}, "'field_tesla'; the nearest known here is 'field_z_tesla'"),
        (PROTON | {"field_z_tesla": 1.5}, "proton machine: unknown key 'field_z_tesla'"),
        (PHOTON | {"field_z_tesla": "0.35"}, "field_z_tesla: expected a finite number from -10 to 10, got '0.35'"),
        (PHOTON | {"field_z_tesla": float("nan")}, "field_z_tesla: expected a finite number"),
        (PHOTON | {"leaf_pairs": 80.5}, "leaf_pairs: expected a whole number"),
        (PHOTON | {"upstream_air": "false"}, "upstream_air: expected true or false"),
        (PHOTON | {"spectrum_edges_mev": [1, 2, 3]}, "spectrum_weights: expected a list of 2 numbers"),
        (PHOTON | {"spectrum_edges_mev": [2, 1], "spectrum_weights": [1]}, "in rising order"),
        (PHOTON | {"spectrum_edges_mev": [1, 6000], "spectrum_weights": [1]}, r"spectrum_edges_mev\[1\]"),
        (PHOTON | {"spectrum_edges_mev": [1, 2], "spectrum_weights": [0]}, "all are 0"),
        (PROTON | {"air_scatter_share": 60}, "air_scatter_share: expected a finite number from 0 to 1"),
        (PROTON | {"air_scatter_share": True}, "air_scatter_share: expected"),
        (PROTON | {"name": "two\nlines"}, "name: expected one line"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_key(tmp_path, settings, cause):
    with pytest.raises(InputError, match=f"mine.json: .*{cause}"):
        load(tmp_path, settings)


def test_a_name_may_be_pasted_from_a_document(tmp_path):
    assert load(tmp_path, PHOTON | {"name": "Linac\xa02, Zürich"}).name == "Linac\xa02, Zürich"


def test_the_command_lists_the_machines_and_prints_one_as_a_file(tmp_path, capfd):
    printed = []
    for arguments in [], ["doserad2026-proton"]:
        with pytest.raises(SystemExit, match="0"):
            main(["machines", *arguments])
        printed.append(capfd.readouterr().out)
    assert [line.split()[0] for line in printed[0].splitlines()] == ["doserad2026-photon", "doserad2026-proton"]
    assert load(tmp_path, json.loads(printed[1])) == challenge_machine("proton")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match=r"truebeam: no such machine file, .* doserad2026-photon"):
        beam3r.load_machine("truebeam")


def test_jaws_cut_both_ways(aim):
    machine = replace(challenge_machine("photon"), jaw_mm=12)
    assert machine.area_cm2(aim("photon", 0)) == pytest.approx(2.4**2)
    assert np.abs(machine.openings_mm(aim("photon", 0))).max() == 12
