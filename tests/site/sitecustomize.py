"""For the processes that tests start. Most of their short lives goes to importing frameworks."""

import gc

# Full collections take a seventh of that time, and find no garbage. The others stay as they are.
gc.set_threshold(*gc.get_threshold()[:2], 200)
