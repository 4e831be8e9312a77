"""The only part of raynas that uses Ray's runtime."""

import importlib.util

from raynas.system.imports import import_without

# It imports torch for a type annotation alone, which would take seconds in the driver and in
# each worker.
if importlib.util.find_spec("tensorboardX"):
    import_without("tensorboardX", "torch")
