import os
import subprocess
import sys
import venv

import pytest

COMMAND = [sys.executable, "-c", "from graphkiln.cli import main; main()", "exec"]
ENGINE = "import onnxruntime; print(onnxruntime.__name__)"


def test_a_script_and_its_children_get_the_stand_in(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import subprocess, sys\nprint(__name__, sys.argv[1:], input(), flush=True)\n"
        f"subprocess.run([sys.executable, '-c', {ENGINE!r}])\nsys.exit(3)"
    )
    words = ["--help", "--dim-param", "@n", "1", "--", "-x"]
    done = subprocess.run(
        [*COMMAND, tmp_path / "script.py", *words], input="typed\n", capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (3, "")
    assert done.stdout == f"__main__ {words} typed\ngraphkiln.compat.onnxruntime\n"


@pytest.mark.parametrize(
    ("words", "started"),
    [("-m module -h", [sys.executable, "-m", "module", "-h"]), ("sh job.sh", ["sh", "job.sh"])],
)
def test_other_kinds_of_program(graphkiln, monkeypatch, words, started):
    calls = []
    monkeypatch.setenv("PYTHONPATH", "theirs")
    monkeypatch.setattr(os, "execvpe", lambda _, words, env: calls.append((words, env["PYTHONPATH"])))
    graphkiln(f"exec {words}")
    assert calls[0][0] == started
    assert calls[0][1].endswith(f"site{os.pathsep}theirs")


def test_the_python_of_another_environment_is_told_what_to_install(tmp_path):
    venv.create(tmp_path, symlinks=True)
    python, program = tmp_path / "bin" / "python", "try: import onnxruntime\nexcept ImportError: exit(3)"
    done = subprocess.run([*COMMAND, python, "-c", program], capture_output=True, text=True)
    assert done.returncode == 3
    assert done.stderr.endswith(f"install it there: {python} -m pip install graphkiln\n")


def test_a_missing_program(graphkiln):
    assert graphkiln("exec absent.py") == (2, "", "graphkiln: 'absent.py' is neither a file nor a command\n")
