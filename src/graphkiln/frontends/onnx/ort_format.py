"""Turns an `.ort` file, which is ONNX Runtime's own format, into the ONNX model that it describes.

The file is a FlatBuffer. Each enumeration here lists the fields of one of its tables in the order of ONNX
Runtime's schema, `ort.fbs`, up to the last that matters. What the file says of kernels is left unread.
"""

from enum import IntEnum

import onnx
from onnx import AttributeProto

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.flatbuffer import Damaged, FlatBuffer, Table
from graphkiln.frontends.onnx.parsing import LARGE_FIELD, leave_in_own_file

NEWEST_VERSION = 6

_Session = IntEnum("_Session", "version model", start=0)
_Model = IntEnum(
    "_Model",
    "ir_version opsets producer producer_version domain version doc graph graph_doc metadata",
    start=0,
)
_Opset = IntEnum("_Opset", "domain version", start=0)
_Entry = IntEnum("_Entry", "key text", start=0)
_Graph = IntEnum("_Graph", "initializers infos nodes last_node edges inputs outputs sparse", start=0)
_Node = IntEnum(
    "_Node", "label doc domain since position op_type is_fused provider inputs outputs attributes", start=0
)
_Attribute = IntEnum("_Attribute", "label doc type f i s t g floats ints strings tensors graphs", start=0)
_Tensor = IntEnum("_Tensor", "label doc dims data_type raw_data strings external_offset", start=0)
_Sparse = IntEnum("_Sparse", "values indices dims", start=0)
_Info = IntEnum("_Info", "label doc type", start=0)
_Type = IntEnum("_Type", "denotation kind details", start=0)
_TensorType = IntEnum("_TensorType", "element shape", start=0)
_SequenceType = IntEnum("_SequenceType", "element", start=0)
_MapType = IntEnum("_MapType", "keys values", start=0)
_Shape = IntEnum("_Shape", "dims", start=0)
_Dimension = IntEnum("_Dimension", "size denotation", start=0)
_Size = IntEnum("_Size", "kind number symbol", start=0)

_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_NUMBER, _SYMBOL = 1, 2


def is_ort_format(contents: memoryview) -> bool:
    """An ONNX file has its producer's name where this has `ORTM`, but no zeros before it."""
    return bytes(contents[2:8]) == b"\0\0ORTM"


def parse_ort_format(contents: memoryview, with_weights: bool) -> onnx.ModelProto:
    """Without weights, each large tensor becomes external data in `OWN_FILE`. Raises `Damaged`."""
    session = FlatBuffer(contents).root()
    version = _text(session, _Session.version)
    if not (version.isascii() and version.isdigit() and len(version) < 10):
        raise Damaged("it does not say which version of the format it has")
    if int(version) > NEWEST_VERSION:
        raise UnsupportedError(
            f"the model has version {version} of the .ort format, but the newest known is {NEWEST_VERSION}"
        )
    table = _required(session, _Session.model)
    model = onnx.ModelProto(
        ir_version=table.number(_Model.ir_version, "q"),
        producer_name=_text(table, _Model.producer),
        producer_version=_text(table, _Model.producer_version),
        domain=_text(table, _Model.domain),
        model_version=table.number(_Model.version, "q"),
        doc_string=_text(table, _Model.doc),
    )
    for opset in table.tables(_Model.opsets):
        model.opset_import.add(domain=_text(opset, _Opset.domain), version=opset.number(_Opset.version, "q"))
    for entry in table.tables(_Model.metadata):
        model.metadata_props.add(key=_text(entry, _Entry.key), value=_text(entry, _Entry.text))
    _read_graph(model.graph, _required(table, _Model.graph), with_weights)
    model.graph.doc_string = _text(table, _Model.graph_doc)
    return model


def _required(table: Table, field: IntEnum) -> Table:
    if (found := table.table(field)) is None:
        raise Damaged(f"the field {field.name!r} is missing")
    return found


def _decoded(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise Damaged("a name is not UTF-8") from None


def _text(table: Table, field: int) -> str:
    return _decoded(table.string(field))


def _texts(table: Table, field: int) -> list[str]:
    return [*map(_decoded, table.strings(field))]


def _read_graph(graph: onnx.GraphProto, table: Table, with_weights: bool) -> None:
    graph.name = "graph"  # The format keeps none, and ONNX requires one.
    for tensor in table.tables(_Graph.initializers):
        _read_tensor(graph.initializer.add(), tensor, with_weights)
    for sparse in table.tables(_Graph.sparse):
        made = graph.sparse_initializer.add(dims=sparse.numbers(_Sparse.dims, "q"))
        _read_tensor(made.values, _required(sparse, _Sparse.values), with_weights)
        _read_tensor(made.indices, _required(sparse, _Sparse.indices), with_weights)
    infos = {_text(info, _Info.label): info for info in table.tables(_Graph.infos)}
    inputs, outputs = _texts(table, _Graph.inputs), _texts(table, _Graph.outputs)
    stated = {"", *inputs, *outputs, *(tensor.name for tensor in graph.initializer)}
    others = [name for name in infos if name not in stated]
    for listed, names in (graph.input, inputs), (graph.output, outputs), (graph.value_info, others):
        for name in names:
            if name not in infos:
                raise Damaged(f"the value {name!r} is not described")
            declared = listed.add(name=name).type
            if type_ := infos[name].table(_Info.type):
                _read_type(declared, type_)
    for node in table.tables(_Graph.nodes):
        _read_node(graph.node.add(), node, with_weights)


def _read_node(node: onnx.NodeProto, table: Table, with_weights: bool) -> None:
    node.name, node.domain = _text(table, _Node.label), _text(table, _Node.domain)
    node.op_type = _text(table, _Node.op_type)
    node.input.extend(_texts(table, _Node.inputs))
    node.output.extend(_texts(table, _Node.outputs))
    for attribute in table.tables(_Node.attributes):
        _read_attribute(node.attribute.add(), attribute, with_weights)


def _read_attribute(attribute: AttributeProto, table: Table, with_weights: bool) -> None:
    attribute.name = _text(table, _Attribute.label)
    match kind := table.number(_Attribute.type, "i"):
        case AttributeProto.FLOAT:
            attribute.f = table.number(_Attribute.f, "f")
        case AttributeProto.INT:
            attribute.i = table.number(_Attribute.i, "q")
        case AttributeProto.STRING:
            attribute.s = table.string(_Attribute.s)
        case AttributeProto.TENSOR:
            _read_tensor(attribute.t, _required(table, _Attribute.t), with_weights)
        case AttributeProto.GRAPH:
            _read_graph(attribute.g, _required(table, _Attribute.g), with_weights)
        case AttributeProto.FLOATS:
            attribute.floats.extend(table.numbers(_Attribute.floats, "f"))
        case AttributeProto.INTS:
            attribute.ints.extend(table.numbers(_Attribute.ints, "q"))
        case AttributeProto.STRINGS:
            attribute.strings.extend(table.strings(_Attribute.strings))
        case AttributeProto.TENSORS:
            for tensor in table.tables(_Attribute.tensors):
                _read_tensor(attribute.tensors.add(), tensor, with_weights)
        case _:
            raise Damaged(f"the attribute {attribute.name!r} has the type {kind}")
    attribute.type = kind


def _read_tensor(tensor: onnx.TensorProto, table: Table, with_weights: bool) -> None:
    tensor.name, tensor.data_type = _text(table, _Tensor.label), table.number(_Tensor.data_type, "i")
    tensor.dims.extend(table.numbers(_Tensor.dims, "q"))
    if table.has(_Tensor.external_offset) and table.number(_Tensor.external_offset, "q") >= 0:
        raise Damaged(f"the tensor {tensor.name!r} has its data elsewhere, as only a checkpoint's may")
    span = table.vector(_Tensor.raw_data, 1)
    if tensor.data_type == tensor.STRING:
        tensor.string_data.extend(table.strings(_Tensor.strings))
    elif with_weights or len(span) < LARGE_FIELD:
        tensor.raw_data = bytes(table.buffer.contents[span.start : span.stop])
    else:
        leave_in_own_file(tensor, span)


def _read_type(declared: onnx.TypeProto, table: Table) -> None:
    kind, details = table.number(_Type.kind, "B"), _required(table, _Type.details)
    if kind == _SEQUENCE:
        _read_type(declared.sequence_type.elem_type, _required(details, _SequenceType.element))
    elif kind == _MAP:
        declared.map_type.key_type = details.number(_MapType.keys, "i")
        _read_type(declared.map_type.value_type, _required(details, _MapType.values))
    elif kind == _TENSOR:
        declared.tensor_type.elem_type = details.number(_TensorType.element, "i")
        if shape := details.table(_TensorType.shape):
            declared.tensor_type.shape.SetInParent()
            for dimension in shape.tables(_Shape.dims):
                _read_dimension(declared.tensor_type.shape.dim.add(), dimension)
    else:
        raise Damaged(f"a value has a type of the kind {kind}")


def _read_dimension(dimension: onnx.TensorShapeProto.Dimension, table: Table) -> None:
    if denotation := _text(table, _Dimension.denotation):
        dimension.denotation = denotation
    if size := table.table(_Dimension.size):
        kind = size.number(_Size.kind, "b")
        if kind == _NUMBER:
            dimension.dim_value = size.number(_Size.number, "q")
        elif kind == _SYMBOL:
            dimension.dim_param = _text(size, _Size.symbol)
