"""Configs, meshes, run folders and checkpoints."""
