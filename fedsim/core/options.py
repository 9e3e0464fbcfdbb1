"""The base of every scenario section: an immutable model whose fields are its options and docs."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from fedsim.core.errors import InputError, blame_input


def dotted(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads `a.b = 1` as a table in a table; this gives the dotted key back."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = dotted(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{k}": v for k, v in inner.items()}
    return flat


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = str(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and "bool" not in annotation and "Any" not in annotation:
            raise ValueError("should not be true or false")
        return value

    @classmethod
    def option_names(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def accepts(cls, key: str) -> bool:
        return key in cls.option_names()

    def unused_options(self) -> dict[str, str]:
        """The options that have no effect beside this section's other values, each with why.

        A reason completes "KEY has no effect: ...". The user is told of those not at their default.
        """
        return {}


class FunctionOptions(Options):
    """A section served by a user's function, whose parameters are further options."""

    model_config = ConfigDict(extra="allow")
    function: ClassVar[Callable[..., Any]]

    @classmethod
    def wrapping(cls, function: Callable[..., Any]) -> type[Self]:
        namespace = {"function": staticmethod(function), "__module__": cls.__module__}
        namespace["__doc__"] = cls.__doc__
        return type(cls.__name__, (cls,), namespace)

    @classmethod
    def _parameters(cls) -> list[inspect.Parameter]:
        return list(inspect.signature(cls.function).parameters.values())

    @classmethod
    def _named_parameters(cls) -> list[inspect.Parameter]:
        return [p for p in cls._parameters() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    @classmethod
    def option_names(cls) -> list[str]:
        return [*cls.model_fields, *(parameter.name for parameter in cls._named_parameters())]

    @classmethod
    def accepts(cls, key: str) -> bool:
        return super().accepts(key) or any(p.kind is p.VAR_KEYWORD for p in cls._parameters())

    def call(self, section: str) -> Any:
        """The function's result on the options that `[section]` gives it."""
        arguments = dict(self.model_extra or {})
        for parameter in self._named_parameters():
            if parameter.name not in arguments and parameter.default is parameter.empty:
                raise InputError(
                    f"{section}.name: the function needs the argument '{parameter.name}'. "
                    f"Set {section}.{parameter.name}, or give it a default."
                )
        with blame_input(f"{section}.name: the function failed", "Correct it or its options."):
            return type(self).function(**arguments)
