"""The core's functions, for the modules that those functions are built on."""

import sys
from typing import Any

# The package is still loading when this runs, so look a function up only when it is called.
core: Any = sys.modules["probgraph.core"]
