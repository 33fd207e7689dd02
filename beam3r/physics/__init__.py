"""Tissue properties and the analytic dose of each particle."""
