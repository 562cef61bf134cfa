"""What one run of the command was asked to do: the library's options, and those of the command alone."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mssmplus_app.features import FeatureSet
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.options import (
    DEFAULT_GROUPS,
    DEFAULT_WITHIN_YEARS,
    Choice,
    Machine,
    MapOptions,
    ModelOptions,
    QuestionOptions,
    RegionOptions,
    Sources,
    existing_file,
    existing_folder,
    feature_set,
    option,
)

if TYPE_CHECKING:
    from mssmplus_app.work.workspace import Workspace

ANALYSES = ("maps", "classify", "regions", "vendors", "sweep", "ablation")
DEFAULT_ANALYSES = ANALYSES[:3]
SIGNS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "-", ",": "+"}


def folder_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", text):
        raise ValueError(f"{text!r} is no folder name: use letters, digits and . _ + -")
    return text


def _word(text: str | None) -> str:
    """A group or a column as part of a folder's name."""
    spelt = re.sub(r"[<>]=?|[=,]", lambda sign: SIGNS[sign[0]], text or "")
    return re.sub(r"[^\w+-]", "", spelt)


@dataclass(frozen=True, kw_only=True)
class Settings(Sources, Machine, QuestionOptions, MapOptions, RegionOptions, ModelOptions):
    """The command line's options under their own names."""

    level: str
    model: Path | None = option(None, existing_folder)
    dry_run: bool = False
    use_plugin: Path | None = option(None, existing_file)

    fs_license_file: Path | None = option(None, existing_file)
    sampling: str = option("trilinear", Choice(("trilinear", "nearest")))
    compute_lgi: bool = False
    coregister: tuple[str, ...] = option((), Choice(("T2w", "FLAIR")), many=True)

    name: str | None = option(None, folder_name)
    analyses: tuple[str, ...] = option((), Choice(ANALYSES), many=True)
    features: tuple[FeatureSet, ...] = option(("mssmplus", "thickness"), feature_set, many=True)
    adapt: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.analyses:  # an interaction is a matter of maps; a model would only repeat the main question
            usual = (name for name in DEFAULT_ANALYSES if not (self.interaction and name == "classify"))
            object.__setattr__(self, "analyses", tuple(usual))

    def conflicts(self) -> dict[str, Any]:
        return super().conflicts() | {"--adapt needs the --model to adapt.": self.adapt and not self.model}

    @property
    def work(self) -> Path:
        return self.work_dir or self.output_dir / "work"

    def for_model(self) -> "Settings":
        """With the ``model``'s space, features and question, and with gyrification computed if it had it so."""
        from mssmplus_app.models.trained import load_model

        assert self.model
        model = load_model(self.model)
        if self.level == "participant":
            model.require_single_scans()
        space, made = model.saved["Template"]["Space"], model.saved["Card"]["FeatureSettings"]
        if self.space not in (None, space):
            raise InputError(f"{self.model} works on {space}, not {self.space}. Leave out --space.", Exit.USAGE)
        sampling = (made.get("gwc") or {}).get("Sampling", self.sampling)
        if self.level == "participant" and sampling != self.sampling:
            raise InputError(f"{self.model} was trained with --sampling {sampling}. Use that too.", Exit.USAGE)
        compute_lgi = self.compute_lgi or (made.get("lgi") or {}).get("Method") == "MSSM+"
        return replace(
            self, space=space, compute_lgi=compute_lgi, **model.with_own_question(self.keywords(QuestionOptions))
        )

    @property
    def group_dir(self) -> Path:
        return self.output_dir / "group" / (self.name or self._name_of_question)

    @property
    def _name_of_question(self) -> str:
        name = "vs".join(map(_word, self.groups or DEFAULT_GROUPS))
        if self.outcome or self.trend:
            name = "-".join(map(_word, self.trend or [self.outcome]))
        elif self.converts:
            name = "to".join(map(_word, self.converts)) + f"{self.within or DEFAULT_WITHIN_YEARS:g}y"
        return (name + f"_by-{_word(self.interaction)}" * bool(self.interaction) + "_change" * self.change)[:200]

    @cached_property
    def workspace(self) -> "Workspace":
        from mssmplus_app.app.plugins import ClusterWorkspace  # --help waits for no library
        from mssmplus_app.work.workspace import Workspace

        place = self.work, self.nprocs, self.mem_gb, self.device
        return ClusterWorkspace(*place, plugin_file=self.use_plugin) if self.use_plugin else Workspace(*place)
