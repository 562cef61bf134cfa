"""One module for each value of ``--analyses``."""

from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from mssmplus_app.app.settings import ANALYSES, Settings
from mssmplus_app.study.plan import Needs, Plan
from mssmplus_app.study.study import Study


class Analysis(Protocol):
    def needs(self, plan: Plan) -> Needs:
        """The work ahead; or ``InputError``, before any long work, if the cohort does not allow it."""

    def run(self, study: Study, folder: Path) -> None:
        """Write the results into the run's folder."""


def asked_for(settings: Settings) -> list[Analysis]:
    return [
        cast(
            Analysis,
            import_module(
                {"classify": "mssmplus_app.models.cross_validation", "vendors": "mssmplus_app.app.vendors"}.get(
                    name, f"{__name__}.{name}"
                )
            ),
        )
        for name in ANALYSES
        if name in settings.analyses
    ]
