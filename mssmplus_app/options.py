"""Every option with its default and its check, once for the command and for Python. It loads no library."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Any

from mssmplus_app.features import SPACES, FeatureSet
from mssmplus_app.messages import Exit, InputError

DEFAULT_GROUPS = ("AD", "CN")
DEFAULT_WITHIN_YEARS = 3.0
DEFAULT_MODELS = ("sv-vit", "linear", "covariates")


@dataclass(frozen=True)
class Number:
    """Reads a number, as ``int`` or ``float`` would, within bounds."""

    kind: type
    low: float
    high: float

    def __call__(self, given: Any) -> float:
        with suppress(ValueError, TypeError, OverflowError):
            if self.low <= (value := self.kind(given)) <= self.high and value == float(given):
                return value
        raise ArgumentTypeError(f"{given} is not {self}")

    def __str__(self) -> str:
        return f"a {'whole ' * (self.kind is int)}number between {self.low} and {self.high}"


@dataclass(frozen=True)
class Choice:
    values: tuple[str, ...]

    def __call__(self, given: Any) -> str:
        if given not in self.values:
            raise ValueError(f"{given!r} is none of {', '.join(self.values)}")
        return given


def absolute_path(given: Any) -> Path:
    return Path(given).absolute()


def existing_folder(given: Any) -> Path:
    if not Path(given).is_dir():
        raise InputError(f"There is no folder {given}. In a container, give the mounted path.", Exit.MISSING_INPUT)
    return absolute_path(given)


def existing_file(given: Any) -> Path:
    if not Path(given).is_file():
        raise InputError(f"There is no file {given}. In a container, give the mounted path.", Exit.MISSING_INPUT)
    return absolute_path(given)


def feature_set(given: Any) -> FeatureSet:
    return given if isinstance(given, FeatureSet) else FeatureSet.parse(str(given))


def device(given: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(given)):
        raise ValueError(f"{given!r} is none of auto, cpu, cuda, cuda:N")
    return str(given)


def column_names(given: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    """From a mapping, or from ``NAME=COLUMN`` texts."""
    pairs = given.items() if isinstance(given, Mapping) else (text.partition("=")[::2] for text in given)
    named = {name.strip().lower(): column.strip() for name, column in pairs}
    if not all((*named, *named.values())):
        raise ValueError("write each entry as NAME=COLUMN")
    return named


def option(default: Any, read: Callable[[Any], Any] = str, *, many: bool = False, distinct: bool = True) -> Any:
    """A field whose value passes through ``read``. With ``many`` it is a tuple, for which one value will do."""
    return field(default=default, metadata={"read": read, "many": many, "distinct": distinct})


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks and converts its fields. ``None`` means that the data or the machine decide."""

    def __post_init__(self) -> None:
        for each in fields(self):
            if (given := getattr(self, each.name)) is not None and each.metadata:
                try:
                    object.__setattr__(self, each.name, _read(given, **each.metadata))
                except (ArgumentTypeError, ValueError, TypeError) as error:
                    raise InputError(f"{flag(each.name)}: {error}.", Exit.USAGE) from error
        for message, holds in self.conflicts().items():
            if holds:
                raise InputError(message, Exit.USAGE)

    def conflicts(self) -> dict[str, Any]:
        """Messages about options that do not go together, each with whether it applies."""
        return {}

    def keywords(self, *kinds: type["Options"]) -> dict[str, Any]:
        """The values of the fields that these kinds of options have."""
        return {each.name: getattr(self, each.name) for kind in kinds for each in fields(kind)}


def split_options(given: Mapping[str, Any], *kinds: type[Options]) -> list[dict[str, Any]]:
    """The keywords that belong to each kind of options."""
    names = [[each.name for each in fields(kind)] for kind in kinds]
    if unknown := [name for name in given if not any(name in own for own in names)]:
        raise TypeError(f"There is no option {unknown[0]!r} here. The options are: {', '.join(chain(*names))}.")
    return [{name: given[name] for name in own if name in given} for own in names]


def _read(given: Any, read: Callable[[Any], Any], many: bool, distinct: bool) -> Any:
    if not many:
        return read(given)
    values = map(read, given if isinstance(given, Iterable) and not isinstance(given, str) else [given])
    return tuple(dict.fromkeys(values) if distinct else values)


@dataclass(frozen=True, kw_only=True)
class Sources(Options):
    """Where a study's files are, and which of its people and sessions to take."""

    bids_dir: Path = option(None, existing_folder)
    output_dir: Path = option(None, absolute_path)
    fs_subjects_dir: Path | None = option(None, existing_folder)
    space: str | None = option(None, Choice(tuple(SPACES)))
    participant_label: tuple[str, ...] = option((), many=True)
    session_label: tuple[str, ...] = option((), many=True)
    bids_filter_file: Path | None = option(None, existing_file)
    phenotype: tuple[Path, ...] = option((), existing_file, many=True)
    column: Mapping[str, str] = option((), column_names)
    exclude: Path | None = option(None, existing_file)

    def conflicts(self) -> dict[str, Any]:
        message = "OUTPUT_DIR is BIDS_DIR itself. Choose another folder, such as BIDS_DIR/derivatives/mssmplus."
        return super().conflicts() | {message: self.output_dir.resolve() == self.bids_dir.resolve()}


@dataclass(frozen=True, kw_only=True)
class Machine(Options):
    """What a run may use."""

    nprocs: int | None = option(None, Number(int, 1, 4096))
    mem_gb: float | None = option(None, Number(float, 1, 100_000))
    work_dir: Path | None = option(None, absolute_path)
    device: str = option("auto", device)


@dataclass(frozen=True, kw_only=True)
class QuestionOptions(Options):
    """What is asked, of whom, and what is held equal."""

    features: tuple[FeatureSet, ...] | None = option(None, feature_set, many=True)
    groups: tuple[str, ...] | None = option(None, many=True, distinct=False)
    outcome: str | None = option(None)
    trend: tuple[str, ...] | None = option(None, many=True, distinct=False)
    interaction: str | None = option(None)
    change: bool = option(False, bool)
    converts: tuple[str, ...] | None = option(None, many=True, distinct=False)
    within: float | None = option(None, Number(float, 0.1, 50))

    where: tuple[str, ...] = option((), many=True)
    min_age: float | None = option(None, Number(float, 0, 130))
    max_age: float | None = option(None, Number(float, 0, 130))
    holdout: str | None = option(None)

    covariates: tuple[str, ...] | None = option(None, many=True)
    age_degree: int = option(1, Number(int, 0, 4))
    harmonize: str | None = option(None)
    protocol: str = option("nested", Choice(("nested", "published")))
    seed: int = option(0, Number(int, 0, 2**31 - 1))

    baseline: tuple[str, ...] | None = option(None, many=True)
    subgroups: tuple[str, ...] | None = option(None, many=True)
    leave_out: str | None = option(None)
    describe: tuple[str, ...] = option((), many=True)

    @property
    def published(self) -> bool:
        return self.protocol == "published"

    def conflicts(self) -> dict[str, Any]:
        asked = [flag(name) for name in ("groups", "outcome", "trend", "converts") if getattr(self, name)]
        beyond_groups = self.outcome or self.trend or self.interaction or self.change
        return super().conflicts() | {
            f"{' and '.join(asked)} each say what is compared. Keep one of them.": len(asked) > 1,
            "--groups takes two values, the cases and then the controls.": self.groups and len(self.groups) != 2,
            "--converts takes two diagnoses, FROM and TO.": self.converts and len(self.converts) != 2,
            "--trend takes three or more diagnoses in order. For two, use --groups.": (
                self.trend and len(self.trend) < 3
            ),
            "--within is the time limit of --converts, which is not given.": self.within and not self.converts,
            "--converts asks about the first scan alone, so it does not go with --change: later scans may already "
            "show the conversion.": self.converts and self.change,
            "--protocol published fits on everyone, so it cannot keep a --holdout, and it does not --harmonize.": (
                self.published and (self.holdout or self.harmonize)
            ),
            "--protocol published repeats the paper's comparison of two groups at one visit. Leave it out for "
            "--outcome, --trend, --interaction and --change.": self.published and beyond_groups,
        }


@dataclass(frozen=True, kw_only=True)
class MapOptions(Options):
    """How an effect is mapped."""

    fwhm: float = option(10.0, Number(float, 0, 50))
    permutations: int = option(10_000, Number(int, 19, 200_000))
    correction: str = option("cluster", Choice(("cluster", "tfce")))
    cluster_p: float = option(0.01, Number(float, 1e-5, 0.1))
    alpha: float = option(0.05, Number(float, 1e-5, 0.5))
    config: Path | None = option(None, existing_file)

    def conflicts(self) -> dict[str, Any]:
        least_p = min(self.alpha, self.cluster_p if self.correction == "cluster" else 1)
        message = "--permutations is too small for any p-value to reach --alpha or --cluster-p."
        return super().conflicts() | {message: (self.permutations + 1) * least_p < 1}


@dataclass(frozen=True, kw_only=True)
class RegionOptions(Options):
    """Which regions the tables have."""

    atlas: tuple[str, ...] = option(("aparc",), many=True)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which models are fitted, and how they are judged."""

    models: tuple[str, ...] | None = option(None, many=True)
    folds: int = option(4, Number(int, 2, 20))
    supervertices: int | None = option(None, Number(int, 2, 5120))
    supervertex_method: str | None = option(None, Choice(("partition", "bfs")))
    prevalence: float | None = option(None, Number(float, 0.001, 0.999))
    config: Path | None = option(None, existing_file)
