"""One module for each format of data set."""

from feedline_server.system.modules import import_all

import_all(__name__)
