"""Pixels on a GPU. Only device.py touches one, so all else is tested without."""
