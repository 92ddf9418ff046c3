"""A local rank. Its one argument is rank 0's options, in JSON."""

import json
import sys

from quantkit.errors import QuantkitError
from quantkit.runtime.startup import Setup

try:
    Setup(**json.loads(sys.argv[1])).follow()
except QuantkitError as error:
    sys.exit(f"Error: {error}")
