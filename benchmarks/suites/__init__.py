"""One module per suite. Timing suites need an idle machine; statistical suites do not."""

import pkgutil

TIMING_SUITES = (
    "peers",
    "baselines",
    "route_models",
    "route_memory",
    "shapes",
    "scale",
    "files",
    "neural",
    "release",
    "features",
    "commands",
)
STATISTICAL_SUITES = tuple(
    module.name for module in pkgutil.iter_modules(__path__) if module.name not in TIMING_SUITES
)
