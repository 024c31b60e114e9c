"""Decodes a PNG down to a region's last row, and across to its last column.

ISA-L inflates it. Every chunk's checksum is compared, so damage below the region shows too.
Whatever is unusual or damaged is declined, and goes to Pillow.
"""
