"""Scoring dose against a reference."""
