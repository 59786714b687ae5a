"""What a model does differently on a GPU. A model for another target never imports this."""

from collections.abc import Mapping
from typing import Any

from graphkiln.errors import InputError
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import dtype_name
from graphkiln.runtime import feeds
from graphkiln.runtime.options import Options
from graphkiln.targets.gpu.runtime.arrays import DeviceArray, borrow
from graphkiln.targets.gpu.runtime.device import open_device
from graphkiln.targets.gpu.runtime.drivers import is_interpreted
from graphkiln.targets.gpu.target import Arch, arch_named


def arch_for(options: Options) -> Arch:
    return arch_named(open_device().driver.arch if options.arch is None else options.arch)


def describe_card(options: Options) -> str:
    """Compiled code is good wherever this is the same."""
    return arch_for(options).name + ", interpreted" * is_interpreted()


def borrow_feeds(given: Any) -> Any:
    return {name: borrow(name, x) for name, x in given.items()} if isinstance(given, Mapping) else given


def to_array(spec: TensorSpec, feed: Any) -> Any:
    """An array on the card is used where it lies, so nothing converts it."""
    if not isinstance(feed, DeviceArray) or spec.containers:
        return feeds.to_array(spec, feed)
    assert spec.dtype is not None
    if feed.dtype != spec.dtype:
        raise InputError(
            f"the input {spec.name!r} is on the GPU, so it must hold {dtype_name(spec.dtype)} itself, "
            f"not {dtype_name(feed.dtype)}"
        )
    return feed
