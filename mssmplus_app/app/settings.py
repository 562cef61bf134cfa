"""What one run was asked to do: every option with its default."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from mssmplus_app.features import FeatureSet

ANALYSES = ("maps", "classify", "vendors", "sweep", "ablation")
DEFAULT_MODELS = ("sv-vit", "linear", "covariates")
DEFAULT_COVARIATES = ("age", "sex", "vendor")


@dataclass(frozen=True)
class Settings:
    """The command line's options under their own names. ``None`` means that the data or the machine decide."""

    bids_dir: Path
    output_dir: Path
    level: str

    participant_label: tuple[str, ...] = ()
    session_label: tuple[str, ...] = ()
    fs_subjects_dir: Path | None = None
    space: str | None = None
    phenotype: Path | None = None
    column: dict[str, str] = field(default_factory=dict)
    model: Path | None = None
    dry_run: bool = False

    nprocs: int | None = None
    mem_gb: float | None = None
    work_dir: Path | None = None
    device: str = "auto"
    use_plugin: Path | None = None

    fs_license_file: Path | None = None
    bids_filter_file: Path | None = None
    sampling: str = "trilinear"
    compute_lgi: bool = False

    name: str | None = None
    analyses: tuple[str, ...] = ("maps", "classify")
    features: tuple[FeatureSet, ...] = (FeatureSet.parse("mssmplus"), FeatureSet.parse("thickness"))
    models: tuple[str, ...] | None = None
    groups: tuple[str, str] = ("AD", "CN")
    exclude: Path | None = None
    min_age: float | None = None
    max_age: float | None = None
    holdout: tuple[str, str] | None = None
    age_degree: int = 1
    covariates: tuple[str, ...] | None = None
    harmonize: str | None = None
    adapt: bool = False
    fwhm: float = 10.0
    permutations: int = 10_000
    cluster_p: float = 0.01
    alpha: float = 0.05
    supervertices: int | None = None
    supervertex_method: str | None = None
    folds: int = 4
    seed: int = 0
    config: Path | None = None
    protocol: str = "nested"

    @property
    def work(self) -> Path:
        return self.work_dir or self.output_dir / "work"

    @property
    def published(self) -> bool:
        return self.protocol == "published"

    @property
    def group_dir(self) -> Path:
        case, control = (re.sub(r"[^\w+-]", "", group.replace(",", "+")) for group in self.groups)
        return self.output_dir / "group" / (self.name or f"{case}vs{control}")
