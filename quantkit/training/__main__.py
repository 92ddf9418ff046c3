"""A worker that `finetune --pp` has started. Its one argument is [pp, device, threads]."""

import json
import sys

from quantkit.training.finetune import run_rank

run_rank(*json.loads(sys.argv[1]))
