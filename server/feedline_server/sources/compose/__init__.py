"""Sources over other sources."""

from feedline_server.system.modules import import_all

import_all(__name__)
