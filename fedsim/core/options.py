"""The base of every scenario section: an immutable model whose fields are its options and docs."""

import difflib
import dis
import inspect
import logging
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator

from fedsim.core.errors import InputError, blame_input

logger = logging.getLogger(__name__)

_MISSPELT_FROM = 0.85
_READERS_OF_FRAMES = ("locals", "vars", "save_hyperparameters")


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

    @classmethod
    def _with_attributes(cls, **attributes: Any) -> type[Self]:
        # The subclass has no source, and pydantic would search every module for its docstrings.
        config = ConfigDict(use_attribute_docstrings=False)
        inherited = {"__module__": cls.__module__, "__doc__": cls.__doc__, "model_config": config}
        return type(cls.__name__, (cls,), inherited | attributes)


class FunctionOptions(Options):
    """A section served by a user's function, whose parameters are further options."""

    model_config = ConfigDict(extra="allow")
    function: ClassVar[Callable[..., Any]]
    yielding_options: ClassVar[frozenset[str]] = frozenset()
    """Options that came after the first release. A function that names one still gets it."""

    @model_validator(mode="wrap")
    @classmethod
    def _leave_the_function_its_arguments(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        yielded = cls.yielding_options & {parameter.name for parameter in cls._named_parameters()}
        taken = {key: value for key, value in given.items() if key in yielded}
        made = validate({key: value for key, value in given.items() if key not in taken})
        (made.model_extra if made.model_extra is not None else {}).update(taken)
        return made

    @classmethod
    def wrapping(cls, function: Callable[..., Any]) -> type[Self]:
        return cls._with_attributes(function=staticmethod(function))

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
        """`**kwargs` take no key that would be lost there, such as a misspelling of fedsim's."""
        if key in cls.option_names():
            return True
        is_misspelt = difflib.get_close_matches(key, cls.model_fields, cutoff=_MISSPELT_FROM)
        return not is_misspelt and cls._reads_any_key()

    @classmethod
    def _reads_any_key(cls) -> bool:
        rest = next((p.name for p in cls._parameters() if p.kind is p.VAR_KEYWORD), None)
        function: Any = cls.function
        body = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
        # A module without a constructor of its own shows nn.Module's **kwargs, and takes none.
        if rest is None or getattr(body, "__qualname__", "") == "Module.__init__":
            return False
        if not inspect.isfunction(body):
            return True
        # From Python 3.13 on, one instruction may name two variables.
        operands = (step.argval for step in dis.get_instructions(body))
        mentioned = [name for o in operands for name in (o if isinstance(o, tuple) else [o])]
        return any(name in mentioned for name in (rest, *_READERS_OF_FRAMES))

    def call(self, section: str) -> Any:
        """The function's result on the options that `[section]` gives it."""
        arguments, changed = dict(self.model_extra or {}), self.model_dump(exclude_defaults=True)
        for parameter in self._named_parameters():
            name, is_needed = parameter.name, parameter.default is parameter.empty
            is_fedsims = name in type(self).model_fields.keys() - self.yielding_options
            clash = (
                f"{section}.{name}: fedsim acts on this key, so the function's argument '{name}' "
                "does not get it. Rename the argument."
            )
            if is_fedsims and is_needed:
                raise InputError(clash)
            if is_fedsims and name in changed:
                logger.warning("%s", clash)
            if is_needed and name not in arguments:
                raise InputError(
                    f"{section}.name: the function needs the argument '{name}'. "
                    f"Set {section}.{name}, or give it a default."
                )
        with blame_input(f"{section}.name: the function failed", "Correct it or its options."):
            return type(self).function(**arguments)


class NamedOptions(Options):
    """A section that is chosen as "prefix:NAME"."""

    identifier: ClassVar[str]

    @classmethod
    def named(cls, identifier: str) -> type[Self]:
        return cls._with_attributes(identifier=identifier)
