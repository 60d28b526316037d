"""The type and range of each option. They are checked here, once, before a job starts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from adstage.cohort.cohort import SEXES
from adstage.data.augment import Augment
from adstage.errors import InputError
from adstage.preprocess.bold import BoldSettings

Count = Annotated[PositiveInt | None, Field(description="a whole number of 1 or more")]
Whole = Annotated[NonNegativeInt | None, Field(description="a whole number of 0 or more")]
Amount = Annotated[NonNegativeFloat | None, Field(description="a number of 0 or more")]
Share = Annotated[float | None, Field(ge=0, le=1, description="a share from 0 to 1")]
Switch = Annotated[bool | Literal[0, 1] | None, Field(description="True or False")]
AffineRow = tuple[float, float, float, float]
ALWAYS_SET = ("epochs", "batch_size", "learning_rate", "weight_decay", "seed", "val_interval", "min_side")


@dataclass(frozen=True)
class Defaults:
    """One entry of train.json's ``recipes``."""

    epochs: PositiveInt
    batch_size: PositiveInt
    learning_rate: NonNegativeFloat
    weight_decay: NonNegativeFloat
    smoothing: NonNegativeFloat
    min_steps: NonNegativeInt = 0
    tissue: bool = False
    linear: Annotated[float, Field(ge=0, le=1)] = 0.0
    grading: Annotated[float, Field(ge=0, le=1)] = 0.0
    layout: dict[str, Any] = field(default_factory=dict)
    augment: dict[str, NonNegativeFloat | bool] = field(default_factory=dict)
    network_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Texture:
    levels: PositiveInt = 8
    radius: PositiveInt = 2
    planar: bool = True


@dataclass(frozen=True)
class Slab:
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    affine: tuple[AffineRow, AffineRow, AffineRow, AffineRow]


class Options(BaseModel):
    """The options of all configs and studies that are not paths or names. A config declares their defaults."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    model: Literal["xfasnet", "gscanet"] | None = Field(None, description="xfasnet or gscanet")
    visits: Literal["baseline", "all"] | None = Field(None, description="baseline or all")
    space: Literal["native", "mni"] | None = Field(None, description="native or mni")
    split: Literal["person", "slice"] | None = Field(None, description="person or slice")
    image_kind: str | None = Field(None, pattern=r"\S", description="a name such as grey-matter")
    reference: Literal["shipped", "controls"] | None = Field(None, description="shipped or controls")
    sex: str | None = Field(None, pattern=f"(?i)^({'|'.join(SEXES)})$", description="F or M")
    age: float | None = Field(None, ge=0, le=120, description="a number of years from 0 to 120")
    folds: int | None = Field(None, ge=2, description="a whole number of 2 or more")
    repeats: Count = None
    epochs: Count = None
    batch_size: Count = None
    val_interval: Count = None
    threads: Count = None
    seed: Whole = None
    min_side: Whole = None
    explain: Whole = None
    learning_rate: Amount = None
    weight_decay: Amount = None
    test_fraction: Share = None
    val_fraction: Share = None
    linear: Share = None
    grading: Share = None
    young_below: Amount = None
    tissue: Switch = None
    age_curve: Switch = None
    nodal: Switch = None
    bfloat16: Switch = None
    measure: Switch = None
    report: Switch = None
    quiet: Switch = None
    strict: Switch = None
    layout: dict[str, Any] = Field({}, description="a dict")
    network_options: dict[str, Any] = Field({}, description="a dict")
    slab: Slab | None = Field(None, description="a dict with a shape and an affine")
    augment: Augment = Field(Augment(), description="a dict")
    texture: Texture = Field(Texture(), description="a dict")
    bold: BoldSettings = Field(BoldSettings(), description="a dict")
    recipes: dict[str, dict[str, Defaults]] = Field({}, description="a dict")


def _is_computed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("$", "@"))


def check_options(config: Mapping[str, Any]) -> None:
    """Raise for the first option among these keys that does not fit. What a config's expression computes passes."""
    given = {name: value for name, value in config.items() if name in Options.model_fields}
    for name in given.keys() & ALWAYS_SET:
        if given[name] is None:
            raise InputError(f"--{name} is null, but must be {Options.model_fields[name].description}. Leave it out.")
    try:
        Options.model_validate_json(json.dumps(given, default=str), strict=True)
    except ValidationError as error:
        for fault in error.errors():
            if _is_computed(fault["input"]):
                continue
            name, *inner = map(str, fault["loc"])
            if not isinstance(given[name], dict):
                wanted = Options.model_fields[name].description
                raise InputError(f"--{name} is {given[name]!r}, but must be {wanted}.") from None
            path = "::".join([name, *inner])
            if fault["type"] == "unexpected_keyword_argument":
                raise InputError(f"There is no option --{path}.") from None
            raise InputError(f"--{path} is {fault['input']!r}. {fault['msg']}.") from None
