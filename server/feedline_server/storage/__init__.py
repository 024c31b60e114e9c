"""Reads files from disks and object stores, and keeps indexes of them."""
