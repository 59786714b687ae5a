"""Lists the code that the compiler generates for a corpus of models, and compares two commits' lists."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
