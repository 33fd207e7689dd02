"""Fitting a dose model to Monte Carlo labels."""
