"""The base of every config section, and the kinds of value that they share."""

import json
import os
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
)


class Condition(NamedTuple):
    keys: str  # Their names, separated by spaces.
    holds: object  # True if the keys have an effect under the present settings.
    need: str  # What they need, to complete "It needs ...".


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    def conditions(self) -> list[Condition]:
        """List the keys that have an effect only under some of this section's other settings."""
        return []


class Entry(Section):
    """The keys of one type of model or criterion."""

    free_keys: ClassVar[tuple[str, ...]] = ()  # The keys that may change when a run continues.

    def settings(self) -> dict[str, Any]:
        return self.model_dump()

    def changeable_keys(self) -> set[str]:
        return set(self.free_keys)


class Plugin(Entry):
    """A user's class, as `file.py:Name`. Its keys are checked against its constructor."""

    reference: str
    options: dict[str, Any]

    def settings(self) -> dict[str, Any]:
        return self.options


def explained(allowed: str) -> WrapValidator:
    """Give a key of several types one message, where pydantic would give one for each type."""

    def validate(value: Any, as_typed: Callable[[Any], Any]) -> Any:
        try:
            return as_typed(value)
        except ValidationError:
            shown = value if isinstance(value, str) else json.dumps(value)
            raise ValueError(f"it must be {allowed}, not {shown}") from None

    return WrapValidator(validate)


def _absolute(path: str) -> str:
    # Path.expanduser raises for a name such as ~take1, where no user is meant.
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111


def _absolute_if_file(reference: str) -> str:
    """Anchor a module's path, so that a saved config means the same from any folder."""
    if reference.endswith(".py"):
        return _absolute(reference)
    file, colon, name = reference.rpartition(":")
    return _absolute(file) + colon + name if file.endswith(".py") else reference


_ONE_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
AbsolutePath = Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
AbsolutePaths = Annotated[list[AbsolutePath], _ONE_AS_LIST]
Reference = Annotated[str, Field(min_length=1), AfterValidator(_absolute_if_file)]
Words = Annotated[list[str], _ONE_AS_LIST]
Names = Annotated[Words, Field(min_length=1)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
