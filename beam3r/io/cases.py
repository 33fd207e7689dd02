"""The data set's layout: NAME/NAME.json, image/ct.mha or image/mr.mha, dose/, and perhaps noise/ and machine.json."""

from dataclasses import dataclass
from pathlib import Path

from beam3r.errors import InputError
from beam3r.io.files import naming
from beam3r.io.machines import load_machine
from beam3r.io.plans import read_plan
from beam3r.io.schema import load_json
from beam3r.machine.catalogue import Machine, vacuum_machine
from beam3r.plan.beams import PlannedBeam

VARIANT_SEPARATOR = "--"  # drawn cases are PATIENT--VARIANT, so that a split keeps a patient's variants together
PHANTOM = "phantom"  # the patient of drawn phantoms
SHARE_KEY = "share_of_challenge_histories"  # in a case's record


@dataclass(frozen=True)
class CaseFolder:
    """Where the parts of a case lie, whether or not they exist."""

    folder: Path

    @property
    def name(self) -> str:
        """The folder's name, also when it is given as `.` or through a link."""
        folder = self.folder
        return folder.name if (folder / f"{folder.name}.json").is_file() else folder.resolve().name

    @property
    def plan_path(self) -> Path:
        return self.folder / f"{self.name}.json"

    def image_path(self, modality: str) -> Path:
        return self.folder / "image" / f"{modality}.mha"

    @property
    def ct_path(self) -> Path:
        return self.image_path("ct")

    @property
    def dose_folder(self) -> Path:
        return self.folder / "dose"

    @property
    def noise_folder(self) -> Path:
        return self.folder / "noise"

    @property
    def record_path(self) -> Path:
        """How the maps were simulated."""
        return self.folder / "simulation.json"

    @property
    def ledger_path(self) -> Path:
        """What each map was simulated from."""
        return self.folder / "simulated_from.json"

    @property
    def machine_path(self) -> Path:
        return self.folder / "machine.json"

    def machine(self) -> Machine | None:
        """The machine that the case records. `simulate` before 0.3 recorded only its transport, and had no air."""
        if self.machine_path.exists():
            return load_machine(self.machine_path)
        return vacuum_machine(read_plan(self.plan_path)[0].beam.particle) if self.was_simulated() else None

    def was_simulated(self) -> bool:
        """By `simulate`, which records its transport."""
        with naming(self.record_path):
            record = load_json(self.record_path) if self.record_path.exists() else None
        return isinstance(record, dict) and "transport" in record

    def exists(self) -> bool:
        """Any one part marks a case, so that an incomplete one is refused and not passed over."""
        return any(path.exists() for path in (self.plan_path, self.ct_path, self.image_path("mr"), self.dose_folder))


def list_cases(root: Path) -> list[CaseFolder]:
    """`root` is a case or a folder of cases."""
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    if (lone := CaseFolder(root)).plan_path.is_file():
        return [lone]
    visible = (CaseFolder(folder) for folder in sorted(root.iterdir()) if not folder.name.startswith("."))
    cases = [case for case in visible if case.exists()] or ([lone] if lone.exists() else [])
    if not cases:
        raise InputError(f"{root}: expected a case, with {lone.name}.json and image/ct.mha, or a folder of cases")
    return cases


def map_path(folder: Path, planned: PlannedBeam) -> Path:
    return folder / f"{planned.name}.mha"
