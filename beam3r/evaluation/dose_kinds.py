"""What an RT Dose holds, and whether two doses are of one kind. The terms are those of DICOM PS3.3 C.8.8.3."""

import math
from collections.abc import Mapping
from dataclasses import replace

from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io.identity import RtDose

# What each DoseSummationType adds up, other than one whole plan.
SUMMATIONS = {
    "MULTI_PLAN": "the sum of several plans",
    "PLAN_OVERVIEW": "the dose of a plan overview",
    "FRACTION": "one fraction group of a plan",
    "FRACTION_SESSION": "a single fraction",
    "BEAM": "only {beams} of a plan",
    "BEAM_SESSION": "only {beams} of a single fraction",
    "CONTROL_POINT": "only some control points of {beams}, in a single fraction",
    "BRACHY": "brachytherapy set-ups of a plan",
    "BRACHY_SESSION": "brachytherapy set-ups in a single fraction",
    "RECORD": "the dose of a treatment record",
}


def is_effective(dose: Image) -> bool:
    return isinstance(dose, RtDose) and dose.dose_type == "EFFECTIVE"


def require_one_kind(doses: Mapping[object, Image], rbe: float | None) -> None:
    """No file states the RBE in an effective dose, so without one it compares only with another effective dose."""
    effective = [name for name, dose in doses.items() if is_effective(dose)]
    if rbe is None and 0 < len(effective) < len(doses):
        other = next(name for name in doses if name not in effective)
        raise InputError(
            f"{effective[0]}: DoseType: it is EFFECTIVE (weighted by an RBE), and {other} is not; give that RBE to"
            " divide it by, such as --rbe 1.1 for protons, or --rbe 1 if both are weighted"
        )
    if rbe is not None and not 0 < rbe < math.inf:
        raise InputError(f"rbe: expected a positive number, got {rbe}")
    if rbe is not None and not effective:
        raise InputError("rbe: applies only to an RTDOSE whose DoseType is EFFECTIVE")


def unweighted(dose: Image, rbe: float | None) -> Image:
    return replace(dose, values_zyx=dose.values_zyx / rbe) if rbe and is_effective(dose) else dose


def kind_notes(role: str, dose: Image, rbe: float | None) -> list[str]:
    """A sentence for each way in which a dose is not the physical dose of one whole plan."""
    if not isinstance(dose, RtDose):
        return []
    notes = []
    if is_effective(dose):
        outcome = "It is shown as it is, in Gy (RBE)" if rbe in (None, 1) else f"It is divided by {rbe:g}"
        notes.append(f"The {role} is weighted by an RBE (DoseType EFFECTIVE). {outcome}.")
    if (summation := dose.summation_type) not in ("PLAN", ""):
        numbers = dose.beam_numbers
        beams = f"beam{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}" if numbers else "one or more beams"
        held = SUMMATIONS.get(summation, "an unknown part of a treatment").format(beams=beams)
        notes.append(f"The {role} holds {held} (DoseSummationType {summation:.20}).")
    return notes
