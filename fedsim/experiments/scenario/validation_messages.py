"""Messages for mistakes in a scenario: the key, then the cause, then the remedy."""

from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from fedsim.core.errors import InputError, did_you_mean, suggest
from fedsim.core.options import Options
from fedsim.experiments.scenario.sections import SECTIONS, Family, Top


def check_top_level(key: str, value: Any) -> None:
    section = SECTIONS.get(key)
    if section is not None and not isinstance(value, dict):
        example = section.selector if isinstance(section, Family) else section.option_names()[0]
        raise InputError(f"{key}: is a section. Set a key in it, such as {key}.{example}.")
    if section is None and isinstance(value, dict):
        raise InputError(f"{key}: there is no such section. {suggest(key, SECTIONS)}")


def unknown_key(section: str, option: str, cls: type[Options]) -> InputError:
    key = f"{section}.{option}".lstrip(".")
    kind = SECTIONS.get(section)
    own = cls.option_names() + ([kind.selector] if isinstance(kind, Family) else [])
    if isinstance(kind, Family) and option in ("name", "kind"):
        hint = f"Did you mean '{kind.selector}'?"
    elif isinstance(kind, Family) and (takers := _choices_taking(kind, option)):
        hint = f"It is an option of {kind.key} = {takers}; choose that, or remove it."
    elif homes := [name for name in ("", *SECTIONS) if name != section and _has(name, option)]:
        place = f"in [{homes[0]}]" if homes[0] else "before the first section"
        hint = f"It belongs {place}, as {f'{homes[0]}.{option}'.lstrip('.')}."
        hint += f" {did_you_mean(option, own)}".rstrip()
    else:
        hint = suggest(option, own if section else [*own, *SECTIONS]) if own else "Remove it."
    return InputError(f"{key}: there is no such option here. {hint}")


def invalid_value(section: str, cls: type[Options], error: ValidationError) -> InputError:
    """The first offending key, with what each alternative of its type would have wanted."""
    problems = error.errors()
    option = str(problems[0]["loc"][0]) if problems[0]["loc"] else ""
    key = f"{section}.{option}".strip(".")
    if problems[0]["type"] == "missing":
        about = cls.model_fields[option].description or ""
        return InputError(f"{key}: is required and has no default. Set it. {about}".rstrip())
    if problems[0]["type"] == "extra_forbidden":
        inner, tables = str(problems[0]["loc"][-1]), _tables_in(cls.model_fields[option].annotation)
        hint = suggest(inner, [name for table in tables for name in table.option_names()])
        return InputError(f"{key}.{inner}: there is no such option here. {hint}")
    if problems[0]["type"] == "value_error":
        reason = problems[0]["msg"].removeprefix("Value error, ")
        return InputError(f"{key}: {reason}{'' if reason.endswith(('.', '?')) else '.'}")
    value = problems[0]["input"]
    wanted = dict.fromkeys(
        problem["msg"].removeprefix("Input should ").partition(", ")[0]
        if problem["type"] != "literal_error"
        else problem["msg"].removeprefix("Input should ")
        for problem in problems
        if problem["loc"][:1] == (option,)
    )
    words = (
        _literal_words(cls.model_fields[option].annotation) if option in cls.model_fields else []
    )
    hint = did_you_mean(value, words) if isinstance(value, str) else ""
    return InputError(f"{key}: should {' or '.join(wanted)}, not {value!r}. {hint}".rstrip())


def _tables_in(annotation: Any) -> list[type[Options]]:
    return [p for p in get_args(annotation) if isinstance(p, type) and issubclass(p, Options)]


def _literal_words(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [word for word in get_args(annotation) if isinstance(word, str)]
    return [word for part in get_args(annotation) for word in _literal_words(part)]


def _choices_taking(family: Family, option: str) -> str:
    takers = []
    for name in family.names():
        try:
            if family.resolve(name).accepts(option):
                takers.append(f'"{name}"')
        except InputError:
            continue  # a broken plug-in must not hide the user's own mistake
    return " or ".join(takers)


def _has(section: str, option: str) -> bool:
    kind = SECTIONS.get(section, Top)
    return bool(_choices_taking(kind, option)) if isinstance(kind, Family) else kind.accepts(option)
