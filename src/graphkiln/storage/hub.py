"""Files and folders on the Hugging Face Hub, by addresses of the form hf://OWNER/REPO@REVISION/FILE."""

import os
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Self

from graphkiln.errors import ModelError, needs_extra
from graphkiln.ir.immutable import immutable

SCHEME = "hf://"
_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^/]+))?"


@immutable
class HubFile:
    repository: str
    revision: str | None
    file: PurePosixPath

    @classmethod
    def at(cls, address: str) -> Self:
        parts = re.fullmatch(SCHEME + r"([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)
        if parts is None:
            raise ModelError(f"{address!r} must have the form hf://OWNER/REPO/FILE")
        return cls(parts[1], parts[2], PurePosixPath(parts[3]))

    def download(self) -> Path:
        """The client shows its own progress, on a terminal only."""
        name = str(self.file)
        if self.file.is_absolute() or ".." in self.file.parts or not name.isprintable():
            raise ModelError(f"{name!r} is not a file inside {self.repository!r}")
        with needs_extra("hub", "a model on the Hub"):
            from huggingface_hub import hf_hub_download
        try:
            return Path(hf_hub_download(self.repository, name, revision=self.revision)).absolute()
        except Exception as error:  # The client lets through the errors of whichever HTTP library it uses.
            raise ModelError(f"cannot fetch {name!r} from {self.repository!r}: {error}") from None

    def beside(self, downloaded: Path, location: str) -> Self:
        """Another file of the same commit as the download, whose folder in the cache is named for that."""
        commit = downloaded.parents[len(self.file.parts) - 1].name
        return replace(self, revision=commit, file=self.file.parent / location)


@immutable
class Folder:
    """The files of a model, by their names within it. These are all on this machine."""

    path: Path

    def __contains__(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def fetch(self, name: str) -> Path:
        """Where a file is. If the folder does not have it, nothing is there."""
        return self.path / name

    def address(self, name: str) -> str:
        """What `gk.compile` takes to open an ONNX file of the folder, with its external data."""
        return str(self.path / name)


@immutable
class HubFolder(Folder):
    """A folder of one commit on the Hub. Each file is downloaded when it is first asked for."""

    remote: HubFile
    names: frozenset[str]

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def fetch(self, name: str) -> Path:
        if name in self:
            replace(self.remote, file=self.remote.file / name).download()
        return self.path / name

    def address(self, name: str) -> str:
        return f"{SCHEME}{self.remote.repository}@{self.remote.revision}/{self.remote.file / name}"


def open_folder(name: str | os.PathLike[str]) -> Folder:
    """A folder, or else OWNER/REPO@REVISION on the Hub. After hf:// the name may go on to a folder within."""
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model must be a folder or a name on the Hub, not {type(name).__name__}")
    text = os.fsdecode(name)
    if os.path.isdir(text):
        return Folder(Path(text).absolute())
    if parts := re.fullmatch(SCHEME + _REPOSITORY + r"(?:/(?P<folder>(?:\w[\w.-]*(?:/|$))*))?", text):
        remote = HubFile(parts["repository"], parts["revision"], PurePosixPath(parts["folder"] or ""))
    elif not os.path.lexists(text) and (parts := re.fullmatch(_REPOSITORY, text)):
        remote = HubFile(parts["repository"], parts["revision"], PurePosixPath())
    else:
        raise ModelError(f"'{text}' is not a folder, nor a name on the Hub of the form OWNER/REPO")
    return _hub_folder(text, remote)


def _hub_folder(name: str, remote: HubFile) -> Folder:
    """If the Hub does not answer, the folder is what was downloaded of it before."""
    with needs_extra("hub", f"'{name}' is not a folder, and a model on the Hub"):
        from huggingface_hub import list_repo_files, try_to_load_from_cache
    anchors = [remote.file / file for file in ("config.json", "genai_config.json")]
    try:
        files = [PurePosixPath(file) for file in list_repo_files(remote.repository, revision=remote.revision)]
    except Exception as error:  # As in `download`.
        for anchor in anchors:
            cached = try_to_load_from_cache(remote.repository, str(anchor), revision=remote.revision)
            if isinstance(cached, str):
                return Folder(Path(cached).absolute().parent)
        raise ModelError(f"'{name}' is not a folder, and cannot be fetched from the Hub: {error}") from None
    if not (found := [replace(remote, file=anchor) for anchor in anchors if anchor in files]):
        raise ModelError(f"'{name}' on the Hub has no config.json")
    downloaded = found[0].download()
    names = (str(file.relative_to(remote.file)) for file in files if file.is_relative_to(remote.file))
    return HubFolder(downloaded.parent, found[0].beside(downloaded, "."), frozenset(names))
