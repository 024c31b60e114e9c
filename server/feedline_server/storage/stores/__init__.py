"""Object stores, a module for each scheme of URL."""

from feedline_server.system.modules import import_all

import_all(__name__)
