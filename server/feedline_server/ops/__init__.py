"""What each op means and draws, for every backend alike. The meanings are torchvision's."""

from feedline_server.system.modules import import_all

import_all(__name__)
