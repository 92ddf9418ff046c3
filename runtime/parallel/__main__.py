"""A worker that the driver has started. Its one argument is the driver's options, in JSON."""

import json
import logging
import sys

from quantkit.errors import QuantkitError
from quantkit.runtime.startup import EngineConfig

logging.disable(logging.WARNING)  # the driver gives the same warnings, on the same terminal
try:
    EngineConfig(**json.loads(sys.argv[1])).run_worker()
except QuantkitError as error:
    sys.exit(f"Error: {error}")
