"""With no commit, lists the working tree. With one, compares that with the working tree; with two, those."""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from replay import corpus

ROOT = Path(__file__).parents[2]


def checked_out(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "src", "tests/replay"], cwd=ROOT)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def listing(tree, models, flags=()):
    command = [sys.executable, tree / "tests/replay/listing.py", *flags]
    environment = os.environ | {"PYTHONPATH": str(tree / "src"), "GRAPHKILN_CACHE_MB": "0"}
    return subprocess.check_output(command, input=json.dumps(models), env=environment, text=True).splitlines()


def main():
    parser = argparse.ArgumentParser("replay", description=__doc__)
    parser.add_argument("commits", nargs="*")
    parser.add_argument("--models", nargs="+", default=[], metavar="FILE", help="more ONNX files")
    parser.add_argument("--graphs", type=int, default=32, help="how many random graphs of each kind")
    parser.add_argument("--machine-code", action="store_true", help="hash LLVM's output, not its input")
    options = parser.parse_args()
    if len(options.commits) > 2:
        parser.error("give at most two commits")
    with tempfile.TemporaryDirectory() as scratch:
        models = [
            *corpus.write(Path(scratch), options.graphs),
            *((path, ["fp32"]) for path in options.models),
        ]
        trees = [checked_out(commit, Path(scratch, str(n))) for n, commit in enumerate(options.commits)]
        flags = ["--machine-code"] if options.machine_code else []
        listings = [listing(tree, models, flags) for tree in [*trees, ROOT][:2]]
    if len(listings) == 1:
        print(*listings[0], sep="\n")
        return 0
    changes = [line for line in difflib.unified_diff(*listings, n=0, lineterm="") if line[0] in "+-"][2:]
    print(*changes or [f"All {len(listings[0]):,} hashes are the same."], sep="\n")
    return 1 if changes else 0


if __name__ == "__main__":
    sys.exit(main())
