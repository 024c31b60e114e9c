"""Opens data sets. Each kind of source registers itself."""

from feedline_server.system.modules import import_all

import_all(__name__)
