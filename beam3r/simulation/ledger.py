"""What each map of a case was simulated from, so that an edit to the case does not leave a stale label."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple

from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io.cases import CaseFolder, map_path
from beam3r.io.files import Staging, naming, writing
from beam3r.io.machines import as_json
from beam3r.io.plans import beam_entry
from beam3r.io.schema import load_json
from beam3r.machine import Machine
from beam3r.plan.beams import PlannedBeam


class Ledger:
    """A digest of the CT, the machine and the beam for each map. A map that has none is not ours, and is left alone."""

    def __init__(self, case: CaseFolder, ct: Image, machine: Machine, plan: Sequence[PlannedBeam]) -> None:
        self._case = case
        self._wanted = _digests(case, ct, machine, plan)
        self._noted: dict[str, str | None] = {}
        if case.ledger_path.exists():
            with naming(case.ledger_path):
                if not isinstance(noted := load_json(case.ledger_path), dict):
                    raise InputError("expected a JSON object with a digest for each map")
            self._noted = noted
        elif case.was_simulated():  # before 0.3: its maps are taken as they are, and watched from now on
            with suppress(OSError):  # a finished set may be read-only
                self._note({planned.name: self._wanted[planned.name] for planned in plan if self.is_finished(planned)})

    def is_finished(self, planned: PlannedBeam) -> bool:
        wanted = self._wanted[planned.name]
        return map_path(self._case.dose_folder, planned).exists() and self._noted.get(planned.name, wanted) == wanted

    def begin(self, beams: Sequence[PlannedBeam]) -> None:
        """Until `finish`, these maps may be old or new, and count as neither."""
        self._note({planned.name: None for planned in beams})

    def finish(self, planned: PlannedBeam) -> None:
        self._note({planned.name: self._wanted[planned.name]})

    def _note(self, digests: dict[str, str | None]) -> None:
        self._noted |= digests
        with Staging() as staging, writing(path := self._case.ledger_path):
            staging.add(path).write_text(json.dumps(self._noted, indent=0), "utf-8")


def _digests(case: CaseFolder, ct: Image, machine: Machine, plan: Sequence[PlannedBeam]) -> dict[str, str]:
    """Of content in the files' own terms, so that neither a copy nor a later release makes a map stale."""
    settings = load_json(case.machine_path) if case.machine_path.exists() else json.loads(as_json(machine))
    voxels = hashlib.sha256(ct.values_zyx.astype("<f4").tobytes()).hexdigest()
    shared = [voxels, astuple(ct.grid), ct.patient_position, settings | {"name": None, "notes": None}]

    def digest(planned: PlannedBeam) -> str:
        entry = beam_entry(planned.beam) | {"gantry_angle": None}  # a ray's is computed, so its last bit may vary
        return hashlib.sha256(json.dumps([shared, entry], sort_keys=True).encode()).hexdigest()[:16]

    return {planned.name: digest(planned) for planned in plan}
