"""The `attribution` command."""

import atexit
import gc
import os

# These settings shorten start-up and exit, and must be made before anything else is imported.
# Imports and events create many objects but few cycles, and nothing needs collecting at exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
# NumPy would start a thread for each core, for linear algebra that is never used.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# pydantic would search every installed package for plug-ins.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
