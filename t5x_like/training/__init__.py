"""Optimisers, the step and the loop."""
