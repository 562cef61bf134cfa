"""MSSM+: multiscale structural mapping of the cortex, as a library and as a BIDS-App.

Each name is imported when it is first used, so ``import mssmplus_app`` itself is instant.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_MODULES = {
    "cohort.cohort": ["load_cohort", "Cohort"],
    "cohort.question": ["ask", "Question"],
    "maps.effects": ["map_effect", "Effect"],
    "models.cross_validation": ["cross_validate", "CrossValidation"],
    "models.experiments": ["sweep", "ablate"],
    "models.vendors": ["compare_vendors"],
    "models.trained": ["load_model", "TrainedModel"],
    "reports.figures": ["plot_map"],
    "messages": ["InputError"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
