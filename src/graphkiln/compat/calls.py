"""The signatures of names that were released before they did anything."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def any_arguments(refusal: type[Exception]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The function still takes any arguments, and answers wrong ones with this error, not a `TypeError`."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise refusal(f"{function.__name__}: {error}") from None
            return function(*arguments, **keywords)

        del call.__wrapped__
        return call

    return decorate
