from pathlib import Path

import pytest

from beam3r.errors import InputError
from beam3r.evaluation.cases import Case
from beam3r.training.labels import Label, find_labels, split_by_patient


def labels_of(patients):
    return [
        Label(Case(Path(f"{name}--{variant:03d}"), [], False, None), None, None)
        for name in patients
        for variant in (0, 1)
    ]


def patients_in(labels):
    return {label.case.folder.name[:-5] for label in labels}


def test_variants_of_a_patient_stay_on_one_side_and_phantoms_train():
    labels, choices = labels_of([*"abcdefgh", "phantom"]), set()
    for seed in range(8):
        training, validation = split_by_patient(labels, 0.25, seed)
        assert (len(training), len(validation), len(patients_in(validation))) == (14, 4, 2)
        assert not patients_in(training) & patients_in(validation)
        assert "phantom" in patients_in(training)
        assert patients_in(split_by_patient(labels[::-1], 0.25, seed)[1]) == patients_in(validation)
        choices.add(frozenset(patients_in(validation)))
    assert len(choices) > 1


def test_only_patient_trains():
    labels = labels_of("a")
    assert split_by_patient(labels, 0.9, 0) == (labels, [])


def test_two_particles_are_refused(photon_labels, proton_labels):
    with pytest.raises(InputError, match=r"ann--000\.json: a proton plan, unlike"):
        find_labels([photon_labels, proton_labels])
