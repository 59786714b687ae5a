"""Benchmarks. Run each from the project's folder, as in `python -m benchmarks.models`."""

import os

# The peers report their use over the network unless they are told not to before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads would spin on the cores being timed.
