"""Treatment machines: data that is passed in. They know nothing of the patient or the weights."""

from beam3r.machine.catalogue import Machine, challenge_machine, check_beam
from beam3r.machine.linac import Linac
from beam3r.machine.nozzle import Nozzle

__all__ = ["Linac", "Machine", "Nozzle", "challenge_machine", "check_beam"]
