"""What all sections of the settings have in common."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_no_boolean)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_no_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_no_boolean)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_no_boolean)]
# Names become folder names and Snakemake wildcards.
NAME_PATTERN = r"^\w[\w.=+,-]*$"
NAME_RULE = "a name takes letters, digits and _ . = + , - but no spaces"
Name = Annotated[str, Field(pattern=NAME_PATTERN, max_length=200)]


class Section(BaseModel):
    """A block of settings. The docstring under a field is its entry in the JSON schema and the reference page."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        populate_by_name=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )

    # A setting with the value given here stays out of the fingerprint, so that stored runs which lack it keep theirs.
    legacy_values: ClassVar[dict[str, Any]] = {}

    def identity(self, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """The settings as they enter a fingerprint."""
        values = self.model_dump(mode="json", exclude=set(without))
        for key in values:
            if isinstance(section := getattr(self, key), Section):
                values[key] = section.identity()
        return {key: value for key, value in values.items() if (key, value) not in self.legacy_values.items()}
