"""Opens a model by its name on the command line: a path, a saved model, or a file on the Hugging Face Hub."""

from dataclasses import replace

from graphkiln.cli.sizes import fix_sizes
from graphkiln.frontends.onnx import Source, read_signature
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import open_source, parse_source
from graphkiln.runtime.saved import read_saved
from graphkiln.storage import hub


def is_saved(name: str) -> bool:
    """A saved model holds native code, so only its name can ask for one, and none comes from the Hub."""
    return name.lower().endswith(".kiln") and not name.startswith(hub.SCHEME)


def open_saved(name: str, threads: int | None) -> tuple[Source, Options]:
    """The source that a saved model holds, with the sizes that were fixed in it."""
    files, options, _ = read_saved(name, threads, with_code=False)
    source = parse_source(files)
    fix_sizes(source, read_signature(source.proto.graph, options.dims).inputs)
    return source, replace(options, dims={})


def open_model(name: str) -> Source:
    return open_saved(name, None)[0] if is_saved(name) else open_source(name)
