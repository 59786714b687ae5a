"""What the docs quote from the compiler is what it prints and holds today."""

import re
from pathlib import Path

import pytest
from support import normal, parse
from support.processors import WIDEST

import graphkiln as gk
from graphkiln.frontends.onnx import import_model
from graphkiln.ir.printer import print_module
from graphkiln.passes import optimize
from graphkiln.planner.ir.printer import print_plan
from graphkiln.planner.scheduler import make_plan
from graphkiln.runtime.program import files_of, parse_source
from graphkiln.targets.cpu.compile import lower
from graphkiln.targets.cpu.microkernels.table import CpuMachine

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```\w*\n(.*?)\n```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_dumps_in_the_architecture_are_real():
    _, text, imported, optimised, planned, _ = blocks("architecture.md")
    program = gk.parse_onnx(parse(text, weights=normal(64, 64), bias=normal(64)))
    module = import_model(parse_source(files_of(program)), program.inputs).module
    assert str(program) == imported
    assert print_module(optimize(module)) == optimised
    assert print_plan(make_plan(lower(module), CpuMachine(WIDEST))) == planned


def test_the_examples_of_an_operator_and_a_rewrite_are_real():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    assert [block in source for block in blocks("extending.md")] == [True, True]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
