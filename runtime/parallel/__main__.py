"""A local rank. Its one argument is rank 0's options, in JSON."""

import json
import logging
import sys

from quantkit.errors import QuantkitError
from quantkit.runtime.startup import EngineConfig

logging.disable(logging.WARNING)  # rank 0 gives the same warnings, on the same terminal
try:
    EngineConfig(**json.loads(sys.argv[1])).run_worker()
except QuantkitError as error:
    sys.exit(f"Error: {error}")
