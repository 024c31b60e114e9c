"""One module for each kind of field: how it is stored, how it follows the ops, how it is made."""

from feedline_server.system.modules import import_all

import_all(__name__)
