from support.language_model import write_folder
from support.server import serving

import graphkiln as gk
from graphkiln.runtime.options import Options
from graphkiln.serve.catalogue import open_models
from graphkiln.targets.gpu.runtime import device


def test_completions_are_those_of_the_cpu(gpu, tmp_path):
    folder, prompts = str(write_folder(tmp_path)), ["a", "bcd"]
    on_cpu = gk.Generator(folder)
    expected = ["".join(token.text for token in on_cpu.stream(text, max_tokens=3)) for text in prompts]
    model = open_models([folder], Options("gpu", threads=1), None, None)._named(folder)
    with serving({"tiny": model}) as clients:
        answer = clients.openai.completions.create(model="tiny", prompt=prompts, max_tokens=3, temperature=0)
    assert [choice.text for choice in answer.choices] == expected and device._devices
