"""The base of every scenario section: an immutable model whose fields are its options and docs."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator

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
    yielding_options: ClassVar[frozenset[str]] = frozenset()
    """Options that came after the first release. A function that takes one still gets it."""

    @model_validator(mode="wrap")
    @classmethod
    def _leave_the_function_its_arguments(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        taken = {
            key: given[key] for key in given if key in cls.yielding_options and cls._takes(key)
        }
        made = validate({key: value for key, value in given.items() if key not in taken})
        (made.model_extra if made.model_extra is not None else {}).update(taken)
        return made

    def unused_options(self) -> dict[str, str]:
        named = {parameter.name for parameter in self._named_parameters()}
        swallowed = (self.yielding_options & (self.model_extra or {}).keys()) - named
        reason = "it goes to your function, which takes any key. Name its arguments to keep it"
        return dict.fromkeys(sorted(swallowed), reason)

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
        return key in cls.model_fields or cls._takes(key)

    @classmethod
    def _takes(cls, key: str) -> bool:
        # A module without a constructor of its own shows nn.Module's **kwargs, and takes none.
        is_bare = getattr(cls.function.__init__, "__qualname__", "") == "Module.__init__"
        return not is_bare and any(
            p.kind is p.VAR_KEYWORD or (p.name == key and p.kind is not p.VAR_POSITIONAL)
            for p in cls._parameters()
        )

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


class NamedOptions(Options):
    """A section that is chosen as "prefix:NAME"."""

    identifier: ClassVar[str]

    @classmethod
    def named(cls, identifier: str) -> type[Self]:
        namespace = {"identifier": identifier, "__module__": cls.__module__, "__doc__": cls.__doc__}
        return type(cls.__name__, (cls,), namespace)
