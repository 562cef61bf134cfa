from .cohort.cohort import Cohort as Cohort
from .cohort.cohort import load_cohort as load_cohort
from .cohort.question import Question as Question
from .cohort.question import ask as ask
from .io.surface_maps import to_surface_image as to_surface_image
from .maps.effects import Effect as Effect
from .maps.effects import map_effect as map_effect
from .maps.regions import Regions as Regions
from .maps.regions import tabulate_regions as tabulate_regions
from .measure.reconstruction import ScanMaps as ScanMaps
from .measure.reconstruction import measure_reconstruction as measure_reconstruction
from .messages import InputError as InputError
from .models.cross_validation import CrossValidation as CrossValidation
from .models.cross_validation import cross_validate as cross_validate
from .models.estimators import AgeCorrector as AgeCorrector
from .models.estimators import Harmonizer as Harmonizer
from .models.estimators import SurfaceClassifier as SurfaceClassifier
from .models.estimators import SurfaceRegressor as SurfaceRegressor
from .models.estimators import VertexPLS as VertexPLS
from .models.experiments import Findings as Findings
from .models.experiments import ablate as ablate
from .models.experiments import sweep as sweep
from .models.trained import TrainedModel as TrainedModel
from .models.trained import load_model as load_model
from .models.vendors import compare_vendors as compare_vendors
from .reports.figures import plot_map as plot_map

__all__: list[str]
__version__: str
