"""Compiles a pipeline into stages, and runs them for each batch."""
