"""Monte Carlo labels from Geant4."""
