"""Ray listens on every interface and looks for cloud services, so its tests get a network of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = [
    *["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"],
    *["sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"', "sh"],
]
"""Runs a command with only loopback. Whatever it starts ends with it."""


@pytest.mark.cluster
def test_on_a_real_cluster(tmp_path):
    probe = subprocess.run(["env", *ISOLATED, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"Ray needs a network namespace, which this system refuses: {probe.stderr.strip()}")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks which cloud it is in.
    settings = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    inner = [sys.executable, "-m", "pytest", "--exitfirst", "--durations=0", "--basetemp", tmp_path / "inner"]
    scenarios = Path(__file__).with_name("on_ray.py")
    subprocess.run([*ISOLATED, *inner, scenarios], env=os.environ | settings, timeout=900, check=True)
