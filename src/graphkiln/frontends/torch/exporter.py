"""Takes a program through the stages of PyTorch's ONNX exporter, with our decompositions and translations.

`torch.onnx.export` takes no decompositions, and makes its registry anew for each graph. Either would double
the time.
"""

import functools
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _core, _decomp, _flags, _fx_passes
from torch.onnx._internal.exporter._registration import ONNXRegistry

from graphkiln.frontends.torch.assertions import (
    ASSERTIONS,
    assert_not_squeezed,
    keeping_assertions,
    remove_settled,
)
from graphkiln.frontends.torch.blame import refuse_mutation, refuse_strides
from graphkiln.frontends.torch.corrections import CORRECTIONS, restore_doubles, restore_output_types
from graphkiln.frontends.torch.decompositions import DECOMPOSITIONS, MISTRANSLATED
from graphkiln.frontends.torch.decompositions.table import Decomposition
from graphkiln.frontends.torch.ignored import refuse_ignored_arguments
from graphkiln.frontends.torch.loops import LOOPS

OPSET = 20


@_flags.set_onnx_exporting_flag
def export(program: ExportedProgram) -> torch.onnx.ONNXProgram:
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = program.run_decompositions(_decompositions())
        _fx_passes.insert_type_promotion_nodes(program.graph_module)
    if mode := detect_fake_mode([node.meta.get("val") for node in program.graph.nodes]):
        mode.shape_env.pending_fresh_unbacked_symbols.clear()  # Promotion's would fail the next translation.
    remove_settled(program)
    assert_not_squeezed(program)
    refuse_mutation(program)
    refuse_strides(program)
    refuse_ignored_arguments(program, _registry())
    translated = _core._exported_program_to_onnx_program(program, registry=_registry())
    restore_doubles(translated)
    with keeping_assertions(translated.model):
        translated.model = _core.onnxscript_apis.convert_version(translated.model, OPSET)
    restore_output_types(translated)
    return translated


@functools.cache
def _registry() -> ONNXRegistry:
    registry = ONNXRegistry.from_torchlib(opset_version=OPSET)
    for operator, translation in (LOOPS | CORRECTIONS | ASSERTIONS).items():
        registry.register_op(operator, translation)
    registry.functions = {
        key: found
        for key, found in registry.functions.items()
        if str(found[0].fx_target) not in MISTRANSLATED
    }
    return registry


def _decompositions() -> dict[Any, Decomposition]:
    translated = set(_decomp.get_onnx_implemented_overloads(_registry()))
    table: dict[Any, Decomposition] = _decomp.create_onnx_friendly_decomposition_table(translated)
    for name, ours in DECOMPOSITIONS.items():
        if operator := functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), torch.ops):
            table[operator] = functools.partial(_either, ours, table[operator]) if operator in table else ours
    return table


def _either(ours: Decomposition, theirs: Decomposition, /, *args: Any, **options: Any) -> Any:
    result = ours(*args, **options)
    return theirs(*args, **options) if result is NotImplemented else result
