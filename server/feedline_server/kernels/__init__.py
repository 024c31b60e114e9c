"""Moves and colours pixels, on the CPU or on a GPU."""
