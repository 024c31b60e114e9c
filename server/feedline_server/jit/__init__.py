"""Compiles Python functions to machine code, and keeps the result on disk."""
