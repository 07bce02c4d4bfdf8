"""Attention and loss back ends."""
