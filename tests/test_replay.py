import shutil

from replay.__main__ import ROOT, listing
from support import normal, parse


def test_a_change_to_one_generator_shows_in_its_kernels_alone(tmp_path):
    path = tmp_path / "layer.onnx"
    model = parse("(float[m, 8] x) => (y) { p = MatMul(x, w) y = Softmax(p) }", w=normal(8, 20))
    path.write_bytes(model.SerializeToString())
    for folder in "src", "tests/replay":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (file,) = (file for file in tmp_path.glob("src/**/*.py") if "\nSUM_BLOCK = 64" in file.read_text())
    file.write_text(file.read_text().replace("\nSUM_BLOCK = 64", "\nSUM_BLOCK = 16"))
    before, after = (set(listing(tree, [(str(path), ["fp32"])])) for tree in (ROOT, tmp_path))
    changed = {tuple(line.split()[2:4]) for line in before - after}
    assert {kernel for _, kernel in changed} == {"reduce1"}
    assert {target for target, _ in changed} >= {"avx512", "avx2", "generic"}
