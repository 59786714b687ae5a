"""Opens a model by its name on the command line: a path, a saved model, or a file on the Hugging Face Hub."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from graphkiln.cli.sizes import fix_sizes
from graphkiln.errors import ModelError, needs_extra
from graphkiln.frontends.onnx import Source, read_signature
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import open_source, parse_source
from graphkiln.runtime.saved import read_saved


def is_saved(name: str) -> bool:
    """A saved model holds native code, so only its name can ask for one, and none comes from the Hub."""
    return name.lower().endswith(".kiln") and not name.startswith("hf://")


def open_saved(name: str, threads: int | None) -> tuple[Source, Options]:
    """The source that a saved model holds, with the sizes that were fixed in it."""
    files, options, _ = read_saved(name, threads, with_code=False)
    source = parse_source(files)
    fix_sizes(source, read_signature(source.proto.graph, options.dims).inputs)
    return source, replace(options, dims={})


def open_model(name: str) -> Source:
    if is_saved(name):
        return open_saved(name, None)[0]
    if not name.startswith("hf://"):
        return open_source(name)
    address = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", name)
    if address is None:
        raise ModelError(f"{name!r} must have the form hf://OWNER/REPO/FILE")
    repository, revision, file = address[1], address[2], PurePosixPath(address[3])
    path = _download(repository, revision, file)
    source = open_source(path)
    # The cache keeps a folder for each commit, and the data must come from the same one as the model.
    commit = path.parents[len(file.parts) - 1].name
    for location in source.data_locations():
        _download(repository, commit, file.parent / location)
    return source


def _download(repository: str, revision: str | None, file: PurePosixPath) -> Path:
    """The client shows its own progress, on a terminal only."""
    if file.is_absolute() or ".." in file.parts or not str(file).isprintable():
        raise ModelError(f"{str(file)!r} is not a file inside {repository!r}")
    with needs_extra("hub", "a model on the Hub"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(repository, str(file), revision=revision))
    except Exception as error:  # The client lets through the errors of whichever HTTP library it uses.
        raise ModelError(f"cannot fetch {str(file)!r} from {repository!r}: {error}") from None
