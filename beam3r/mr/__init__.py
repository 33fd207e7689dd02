"""Synthetic CT: Hounsfield units from an MR image. MONAI is imported only when a generator is built."""

from beam3r.mr.generator import CtGenerator, RegionalGenerators
from beam3r.mr.intensity import require_mr

__all__ = ["CtGenerator", "RegionalGenerators", "require_mr"]
