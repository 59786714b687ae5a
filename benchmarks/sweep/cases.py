"""A case is one ONNX file in a folder of its own, with its feeds, its expected outputs and its records."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Record = dict[str, Any]
"""What a stage found out about a case. It has a `verdict`, and a `cause` if that is a bad one."""

CALLS = 2
EXPORTERS = "torchscript", "dynamo"


@dataclass(frozen=True)
class Case:
    root: Path
    library: str
    family: str
    form: str
    """The exporter that writes the file, or the tool that rewrites an exported one."""

    @property
    def name(self) -> str:
        return f"{self.library}/{self.family}/{self.form}"

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def exported(self) -> bool:
        record = self.record("export")
        return record is not None and record["verdict"] == "exported"

    def record(self, stage: str) -> Record | None:
        path = self.folder / f"{stage}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def write_record(self, stage: str, record: Record) -> None:
        """An interruption leaves the whole record or none, so a stage is done if it has one."""
        draft = self.folder / "draft"
        draft.write_text(json.dumps(record))
        draft.replace(self.folder / f"{stage}.json")

    def forget(self, stage: str) -> None:
        """A check is of one export, and goes with it."""
        for outdated in {stage, "check"}:
            (self.folder / f"{outdated}.json").unlink(missing_ok=True)

    def arrays(self, kind: str) -> list[Arrays]:
        return [dict(np.load(self.folder / f"{kind}_{call}.npz")) for call in range(CALLS)]

    def write_arrays(self, kind: str, calls: list[Arrays]) -> None:
        for call, arrays in enumerate(calls):
            np.savez(self.folder / f"{kind}_{call}.npz", **arrays)


def cases_in(root: Path) -> list[Case]:
    """Those whose export has been tried."""
    return [Case(root, *path.parts[-4:-1]) for path in sorted(root.glob("*/*/*/export.json"))]
