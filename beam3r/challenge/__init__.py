"""The DoseRAD2026 Grand Challenge interface."""
