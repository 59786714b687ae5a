"""The objects beneath `InferenceSession` and `IOBinding`, which clients reach for to save time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphkiln.compat.onnxruntime.devices import OrtDevice

if TYPE_CHECKING:
    from graphkiln.compat.onnxruntime.session import InferenceSession
    from graphkiln.compat.onnxruntime.values import IOBinding, OrtValue

_GETTERS = {
    "inputs_meta": "get_inputs",
    "outputs_meta": "get_outputs",
    "overridable_initializers": "get_overridable_initializers",
    "model_meta": "get_modelmeta",
    "session_options": "get_session_options",
}


class NativeSession:
    """`session._sess`. It has the session's methods, and attributes in place of its getters."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._session, _GETTERS[name])() if name in _GETTERS else getattr(self._session, name)

    def run_with_ort_values(
        self, feeds: Mapping[str, OrtValue], output_names: Sequence[str], run_options: Any = None
    ) -> list[OrtValue]:
        return self._session.run_with_ort_values(output_names, feeds, run_options)


class SessionIOBinding:
    """`binding._iobinding`. It has the binding's methods, but they take an `OrtDevice`."""

    def __init__(self, session: NativeSession) -> None:
        self._binding: IOBinding = session.io_binding()

    @classmethod
    def _beneath(cls, binding: IOBinding) -> SessionIOBinding:
        native = cls.__new__(cls)
        native._binding = binding
        return native

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._binding, name)

    def bind_input(
        self,
        name: str,
        place: Any,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int = 0,
    ) -> None:
        """`place` is the device of the buffer, or else an array."""
        if isinstance(place, OrtDevice):
            self._binding.bind_input(name, place, 0, element_type, shape, buffer_ptr)
        else:
            self._binding.bind_cpu_input(name, place)

    def bind_output(
        self,
        name: str,
        device: OrtDevice,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._binding.bind_output(name, device, 0, element_type, shape, buffer_ptr)
