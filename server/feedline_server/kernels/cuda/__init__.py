"""Pixels on a GPU, with the CPU backend's bytes. Only device.py calls CuPy."""
