"""From a patient and beams to dose patches. Training, the API, the command line and the server all come here."""

from beam3r.engine.dose_engine import DoseEngine
from beam3r.engine.patient import Patient

__all__ = ["DoseEngine", "Patient"]
