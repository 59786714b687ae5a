"""Files on the Hugging Face Hub, by addresses of the form hf://OWNER/REPO@REVISION/FILE."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

from graphkiln.errors import ModelError, needs_extra

SCHEME = "hf://"


@dataclass(frozen=True)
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
