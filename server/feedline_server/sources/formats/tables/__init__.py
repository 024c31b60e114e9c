"""Tables. Only the building of an index needs pyarrow, so the reader imports that when it must."""

from feedline_server.sources.formats.tables import reader as reader
