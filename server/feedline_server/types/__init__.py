"""The types of field: how each is stored, how it follows the ops, and how it is made."""

from feedline_server.system.modules import import_all

import_all(__name__)
