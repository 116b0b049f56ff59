"""Every Python that a test starts runs this first.

By default the garbage collector walks PyTorch's objects several times while they are imported, and
again at the exit. That is half the life of most of these processes.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
