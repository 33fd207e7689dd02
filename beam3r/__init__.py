"""BEAM3R: a neural radiotherapy dose engine. Research software, not a medical device."""

from importlib import import_module

from beam3r.errors import InputError

TYPE_CHECKING = False  # importing typing would put off the command line's handling of Ctrl-C
if TYPE_CHECKING:
    from beam3r.api.calculator import DoseCalculator
    from beam3r.api.images import load_image, save_image
    from beam3r.api.layer import DoseLayer
    from beam3r.api.plans import load_plan
    from beam3r.io.machines import load_machine
    from beam3r.plan.beams import Beamlet, ControlPoint, PlannedBeam
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that the command line starts at once and the engine needs no file libraries."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = [
    "Beamlet",
    "ControlPoint",
    "DoseCalculator",
    "DoseLayer",
    "InputError",
    "PlannedBeam",
    "load_image",
    "load_machine",
    "load_plan",
    "save_image",
]
_MODULES = {
    "DoseCalculator": "api.calculator",
    "DoseLayer": "api.layer",
    "load_machine": "io.machines",
    "load_plan": "api.plans",
    **dict.fromkeys(["load_image", "save_image"], "api.images"),
    **dict.fromkeys(["Beamlet", "ControlPoint", "PlannedBeam"], "plan.beams"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
