"""Sweeps, statistics and reports."""
