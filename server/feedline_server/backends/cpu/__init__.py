"""Pixels on the CPU."""
