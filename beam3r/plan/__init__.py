"""Control points and beamlets."""
