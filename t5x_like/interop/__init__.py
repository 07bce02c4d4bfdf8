"""Hugging Face import and export, with no torch."""
