"""Grids, beam frames and lattices. World coordinates are LPS millimetres; see docs/conventions.md."""
