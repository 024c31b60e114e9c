"""Gets at the blocks under a crop of a JPEG, and decodes no others.

All of it parses untrusted bytes. Whatever is unusual or damaged is declined, and goes to a
library. Every index is in range by a check or by a stated margin, and the tests fuzz it with
Numba's own bounds checks on.
"""
