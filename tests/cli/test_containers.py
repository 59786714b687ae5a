import numpy as np
from support import assert_close, normal


def test_a_sequence_is_fed_and_saved_tensor_by_tensor(graphkiln, save):
    save("(seq(float[N]) s, optional(float[2]) o) => (t, o) { t = SequenceInsert(s, last) }", last=normal(1))
    for length in (2, 3):
        np.save(f"{length}.npy", normal(length))
    assert graphkiln("run model.onnx s=2.npy s=3.npy -o out.npz").status == 0
    saved = np.load("out.npz")
    assert list(saved) == ["t.0", "t.1", "t.2", "o"] and saved["o"].size == 0
    for name, length in zip(saved, (2, 3, 1)):
        assert_close(saved[name], normal(length))
    assert graphkiln("verify model.onnx")[::2] == (
        0,
        "Made up s: sequence of float32[1], o: optional of float32[2]\n",
    )


def test_the_maps_of_a_classifier_become_one_table(graphkiln, save):
    save('(float[N, 2] x) => (p) { p = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x) }')
    assert graphkiln("run model.onnx --batch 3 --fill1 x -o out.npz").status == 0
    saved = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert saved == {"p.keys": ["no", "yes"], "p.values": [[1, 1]] * 3}
    assert graphkiln("verify model.onnx").status == 0


def test_a_map_is_made_up_empty(graphkiln, save):
    save("(map(int64, float) x) => (y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 5]>(x) }")
    assert graphkiln("run model.onnx").out.splitlines()[1].endswith("float32[1, 2]  0 0")
