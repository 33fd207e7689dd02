"""Timing whole jobs, their stages, and the fastest peer."""
