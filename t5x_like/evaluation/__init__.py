"""Measures that compare models."""
