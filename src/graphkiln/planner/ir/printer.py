"""Plans as text."""

from graphkiln.ir.printer import describe
from graphkiln.ir.size import Size, Symbol
from graphkiln.planner.ir import expressions
from graphkiln.planner.ir.kernels import (
    AttentionMerge,
    Bands,
    Gemm,
    Kernel,
    SideBySide,
    TiledAttention,
    TileTransform,
)
from graphkiln.planner.ir.plan import (
    Assign,
    Buffer,
    HostStep,
    Jump,
    Label,
    Launch,
    Plan,
    ReadSizes,
    Require,
    Reserve,
    Step,
)


def print_plan(plan: Plan) -> str:
    names: dict[Buffer | Label, str] = {}
    for buffer in *plan.inputs, *plan.buffers:
        names.setdefault(buffer, f"{buffer.kind}{len(names)}")
    names |= {step: f"L{n}" for n, step in enumerate(plan.steps) if isinstance(step, Label)}
    lines = [_step(step, names) for step in plan.steps]
    lines.append("return " + ", ".join(f"{names[buffer]} : {type_}" for buffer, type_ in plan.outputs))
    for buffer, beneath in plan.arena.items():
        above = f", above {', '.join(names[other] for other in beneath)}" if beneath else ""
        lines.append(f"{names[buffer]} takes {buffer.bytes} bytes{above}")
    return "\n".join(lines)


def _step(step: Step, names: dict[Buffer | Label, str]) -> str:
    buffers = [names[buffer] for buffer in step.buffers]
    match step:
        case Launch(kernel=kernel):
            heading, *body = _kernel(kernel, buffers)
            nodes = ", ".join(origin.op_type for origin in step.origins)
            return "\n".join([f"{heading}    # {nodes}" if nodes else heading, *body])
        case HostStep(instruction=instruction):
            return f"host {describe(instruction.op)}({', '.join(buffers)})"
        case ReadSizes():
            return f"read {', '.join(map(str, step.symbols))} from {buffers[0]}"
        case Assign():
            return "let " + (
                ", ".join(f"{symbol} = {size}" for symbol, size in step.sizes.items()) or "nothing"
            )
        case Require():
            return f"require {step.condition}"
        case Reserve():
            return f"reserve {step.count} elements in {buffers[0]}"
        case Jump():
            unless = "" if step.unless is None else f" unless {buffers[0] if buffers else step.unless}"
            return f"jump to {names[step.target]}{unless}"
        case Label():
            return f"{names[step]}:"
    raise AssertionError(step)


def _kernel(kernel: Kernel, buffers: list[str]) -> list[str]:
    if isinstance(kernel, Bands):
        heading = f"bands of up to {kernel.height} rows"
        body = [line for stage in kernel.stages for line in _kernel(stage, buffers)]
    elif isinstance(kernel, SideBySide):
        heading, body = (
            "side by side",
            [line for member in kernel.members for line in _kernel(member, buffers)],
        )
    else:
        heading, body = f"{kernel.kind} for {_loops(kernel.loops)}", _BodyPrinter(buffers).lines(kernel)
    return [heading, *(f"    {line}" for line in body)]


def _loops(loops: tuple[Symbol, ...]) -> str:
    return ", ".join(f"{loop} < {loop.extent}" for loop in loops) or "one element"


def _mask(mask: tuple[Size, ...]) -> str:
    return " and ".join(f"{size} >= 0" for size in mask)


class _BodyPrinter:
    def __init__(self, buffers: list[str]) -> None:
        self._buffers = buffers
        self._texts: dict[expressions.ScalarExpr, str] = {}

    def lines(self, kernel: Kernel) -> list[str]:
        """A line for each reduction and each node that is used twice, and then the store."""
        nodes = expressions.walk(*kernel.roots)
        children = [child for node in nodes for child in node.children]
        lines: list[str] = []
        for node in nodes:
            text = self._text(node)
            if isinstance(node, expressions.Reduction) or (node.children and children.count(node) > 1):
                lines.append(f"t{len(lines)} = {text}")
                text = f"t{len(lines) - 1}"
            self._texts[node] = text
        if isinstance(kernel, Gemm):
            for number, (name, load) in enumerate(zip(("acc", "twin"), kernel.right_sides)):
                rhs = self._texts[load]
                if kernel.packing:
                    rhs = f"{self._buffers[load.slot]} in panels of {kernel.packing.nr}"
                lines.insert(number, f"{name} = sum of {self._texts[kernel.lhs]} * {rhs}")
        if isinstance(kernel, TiledAttention):
            operands = ", ".join(self._texts[root] for root in kernel.operands)
            lines.append(f"acc = {describe(kernel.op)}({operands})")
        if isinstance(kernel, TileTransform):
            lines.insert(0, f"acc = transform of {self._texts[kernel.source]}")
        if isinstance(kernel, AttentionMerge):
            lines.append(f"acc = merge of the records at {self._texts[kernel.record]}")
        return [*lines, *(self._texts[store] for store in kernel.stores)]

    def _element(self, access: expressions.Load | expressions.Store) -> str:
        indirect = ", ".join(f"{symbol} = {self._texts[index]}" for symbol, index in access.indirect)
        clauses = (f" with {indirect}" if indirect else "") + (
            f" if {_mask(access.mask)}" if access.mask else ""
        )
        return f"{self._buffers[access.slot]}[{access.offset}{clauses}]"

    def _text(self, node: expressions.ScalarExpr) -> str:
        texts = self._texts
        match node:
            case expressions.Literal():
                return f"{node.value:.7g}" if isinstance(node.value, float) else str(node.value)
            case expressions.Position(size=size):
                return str(size)
            case expressions.Inside(mask=mask):
                return _mask(mask)
            case expressions.Load():
                return self._element(node)
            case expressions.Checked(index=index, length=length):
                return f"checked({texts[index]}, {length})"
            case expressions.Apply(function=function, args=args):
                name = node.dtype.name if function == "cast" else function
                return f"{name}({', '.join(texts[arg] for arg in args)})"
            case expressions.Reduction(combine=combine, loops=loops, value=value):
                return f"{combine} over {_loops(loops)} of {texts[value]}"
            case expressions.Store(value=value):
                return f"{self._element(node)} = {texts[value]}"
        return "twin" if isinstance(node, expressions.TwinAccumulator) else "acc"
