"""Control points, beamlets and the machine that delivers them."""
