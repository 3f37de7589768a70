"""Lets a function take an argument under the name that it had in an earlier release."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def renamed_argument(**new_names: str) -> Callable[[Function], Function]:
    """A decorator. Each keyword is an argument's old name, and its value the name that it has now."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            return function(*arguments, **{new_names.get(name, name): value for name, value in named.items()})

        vars(call)["old_argument_names"] = new_names
        return cast(Function, call)

    return decorate
