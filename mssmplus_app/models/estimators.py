"""The links of the chain as scikit-learn estimators. Each calls the code that the command runs.

``X`` has a row for each person. Ages and sites are columns of a DataFrame. A step that reads such a column moves it to
the index of its result, where later steps still find it and no classifier takes it for a feature.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import Template
from mssmplus_app.messages import listing
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.folds import FitRules, Split, gather_folds
from mssmplus_app.models.learning import fit_chain
from mssmplus_app.models.outcomes import CLASSES
from mssmplus_app.models.patches import Patches
from mssmplus_app.options import DEFAULT_GROUPS
from mssmplus_app.recipes import NETWORKS, Config
from mssmplus_app.stats.design import Design, age_design, least_squares_projector
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.pls import label_contrast, pls_weights
from mssmplus_app.stats.tensors import as_float32, as_tensor, inverse_spread

Table: TypeAlias = pd.DataFrame | np.ndarray
Column = Any  # a name, or a position in an array


class _Step(BaseEstimator):
    """Tells the columns that describe people from the features."""

    def _described_by(self, X: pd.DataFrame) -> Sequence[Column]:
        return ()

    def _read(self, X: Any, *, fitting: bool = False) -> tuple[np.ndarray, pd.DataFrame]:
        """The features (n_people, n_features), and the people's columns."""
        if not fitting:
            check_is_fitted(self)
        if isinstance(X, pd.DataFrame):
            # ``DataFrame(maps).assign(age=...)`` mixes numbers and text as names, which scikit-learn refuses.
            names = X.columns.astype(str) if "mixed" in X.columns.inferred_type else X.columns
            validate_data(self, X.set_axis(names, axis=1), reset=fitting, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=fitting, ensure_min_samples=1 + fitting), copy=False)
        if fitting:
            self.described_by_ = list(dict.fromkeys(self._described_by(X)))
        if absent := [name for name in self.described_by_ if name not in _present(self.described_by_, X)]:
            raise ValueError(
                f"{type(self).__name__} needs the column {listing(map(repr, absent))}. Give X as a DataFrame with that "
                "column beside the features, or give the column's name or position when you make the estimator."
            )
        people = {name: X[name] if name in X else X.index.get_level_values(name) for name in self.described_by_}
        features = X.drop(columns=self.described_by_, errors="ignore")
        if features.columns.empty:
            raise ValueError(f"X has {X.shape[1]} feature(s), and all of them describe the people. Add their values.")
        if text := [name for name, kind in features.dtypes.items() if kind.kind not in "biuf"]:
            raise ValueError(f"These columns are no numbers: {listing(text)}. Drop them, or move them to X's index.")
        if fitting:
            self.features_ = features.columns
        values = check_array(features.to_numpy(), dtype=(np.float64, np.float32), estimator=self, input_name="X")
        return values, pd.DataFrame({name: np.asarray(own) for name, own in people.items()}, range(len(X)))


def _present(names: Sequence[Column], X: pd.DataFrame) -> list[Column]:
    return [name for name in names if name in X or name in X.index.names]


def _categories(people: pd.DataFrame) -> tuple:
    """Sites often have numbers for names."""
    return tuple(name for name, kind in people.dtypes.items() if kind.kind not in "iuf" or name == "site")


def _labels(y: ArrayLike | None, values: np.ndarray, control: object = None) -> np.ndarray:
    """A number as it is, and groups as 0 for the controls and 1 for the others. Without ``y`` all are controls."""
    y = np.zeros(len(values)) if y is None else column_or_1d(y, warn=True)
    check_consistent_length(values, y)
    if control is None and not isinstance(y[0], str):
        return check_array(y, ensure_2d=False, dtype=float, input_name="y")
    control = DEFAULT_GROUPS[1] if control is None else control
    if control not in y.tolist():
        raise ValueError(f"y has no {control!r}, only {listing(pd.unique(y))}. Name the controls with control=.")
    return (y != control).astype(float)


def _has_groups(labels: np.ndarray) -> bool:
    return set(labels) == {0, 1}


def _by_vertex(values: np.ndarray, n_maps: int) -> np.ndarray:
    """From one map after another in each row to (n_vertices, n_maps, n_people), which the chain takes."""
    check_scalar(n_maps, "n_maps", (int, np.integer), min_val=1)
    if values.shape[1] % n_maps:
        raise ValueError(f"X has {values.shape[1]:,} feature(s), which cannot be {n_maps} maps of equal length.")
    return np.array(values.reshape(len(values), n_maps, -1).T, np.float32, order="C")


class _Transformer(TransformerMixin, _Step):
    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """The names of the columns that ``transform`` returns."""
        check_is_fitted(self)
        return np.array([name if isinstance(name, str) else f"x{name}" for name in self._columns_out], object)

    @property
    def _columns_out(self) -> pd.Index:
        return self.features_

    def _result(self, X: Any, values: np.ndarray, people: pd.DataFrame) -> Table:
        if not isinstance(X, pd.DataFrame):
            return values
        table = pd.DataFrame(values, X.index, self._columns_out, copy=False)
        moved = [pd.Index(people[name], name=name) for name in people if name in X]
        return table.set_index(moved, append=True) if moved else table


class Harmonizer(_Transformer):
    """Remove each site's shift and scale with ComBat, learned from the training people alone.

    A site with fewer than five training people, or with none, is left as it is.

    Parameters
    ----------
    site : str or int, default "site"
        The column of ``X`` that names each person's site or scanner. For an array, its position.
    covariates : sequence of str, optional
        Columns whose effects are kept. By default ``age`` and ``sex``, where ``X`` has them. The effect of ``y`` is
        kept too, so a site with more cases keeps its disease. ``transform`` needs no ``y``.
    n_maps : int, default 1
        How many maps stand one after another in a row of ``X``. Each map is harmonised by itself.
    control : optional
        The value of ``y`` that marks a control. By default 0, or ``"CN"`` if ``y`` is text.

    Attributes
    ----------
    sites_ : list of str
        The sites that are harmonised.

    Examples
    --------
    >>> import pandas as pd
    >>> site = np.repeat(["north", "south"], 50)
    >>> values = np.random.default_rng(0).normal(size=(100, 30)) + 2 * (site == "north")[:, None]
    >>> harmonized = mp.Harmonizer().fit_transform(pd.DataFrame(values).assign(site=site))
    >>> harmonized.mean(axis=1).groupby("site").mean().round(1).tolist()
    [1.0, 1.0]
    """

    def __init__(
        self,
        site: str | int = "site",
        *,
        covariates: Sequence[str] | None = None,
        n_maps: int = 1,
        control: object = None,
    ) -> None:
        self.site, self.covariates, self.n_maps, self.control = site, covariates, n_maps, control

    def _described_by(self, X: pd.DataFrame) -> Sequence[Column]:
        return [self.site, *_named(self.covariates, ("age", "sex"), X)]

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Learn each site's shift and scale."""
        values, people = self._read(X, fitting=True)
        labels = _labels(y, values, self.control)
        design = Design.fit(people, self.described_by_[1:], _categories(people))
        people = people.assign(label=labels if _has_groups(labels) else labels - labels.mean())
        self.combat_ = ComBat.fit(
            _by_vertex(values, self.n_maps), people, np.arange(len(people)), self.described_by_[0], design
        )
        self.sites_ = self.combat_.sites
        return self

    def transform(self, X: Any) -> Table:
        """The harmonised features, without the site's and the covariates' columns."""
        values, people = self._read(X)
        harmonized = self.combat_.corrector(people)(slice(None), as_tensor(_by_vertex(values, self.n_maps)))
        return self._result(X, harmonized.numpy().T.reshape(values.shape).astype(values.dtype), people)


def _named(chosen: Sequence[str] | None, usual: Sequence[str], X: pd.DataFrame) -> Sequence[Column]:
    names = _present(usual, X) if chosen is None else [chosen] if isinstance(chosen, str) else chosen
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"covariates are the names of a DataFrame's columns, and not {chosen!r}.")
    return names


class AgeCorrector(_Transformer):
    """Subtract from each feature what a control of that age measures.

    The age model is fitted on the training controls, so that it removes ageing and not the disease. If ``y`` is a
    score or is not given, it is fitted on everyone. A missing age counts as the controls' mean age.

    Parameters
    ----------
    age : str or int, default "age"
        The column of ``X`` with each person's age. For an array, its position.
    degree : int, default 1
        The highest power of age.
    control : optional
        The value of ``y`` that marks a control. By default 0, or ``"CN"`` if ``y`` is text.

    Attributes
    ----------
    coef_ : numpy.ndarray of shape (1 + degree, n_features)
        The intercept, and the effects of the powers of standardised age.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"age": [60, 70, 80, 70], "precuneus": [2.6, 2.5, 2.4, 2.2]})
    >>> corrected = mp.AgeCorrector().fit_transform(X, ["CN", "CN", "CN", "AD"])
    >>> print(f"{corrected['precuneus'].iloc[-1]:.1f}")
    -0.3
    """

    def __init__(self, age: str | int = "age", *, degree: int = 1, control: object = None) -> None:
        self.age, self.degree, self.control = age, degree, control

    def _described_by(self, X: pd.DataFrame) -> Sequence[Column]:
        return [self.age]

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Fit the age model."""
        check_scalar(self.degree, "degree", (int, np.integer), min_val=1, max_val=4)
        values, people = self._read(X, fitting=True)
        labels, ages = _labels(y, values, self.control), people.set_axis(["age"], axis=1)
        rows = np.flatnonzero(CLASSES.typical(labels)) if _has_groups(labels) else np.arange(len(labels))
        self.design_ = age_design(ages.iloc[rows], self.degree)
        self.coef_ = least_squares_projector(self.design_.matrix(ages, intercept=True), rows).T @ values
        return self

    def transform(self, X: Any) -> Table:
        """The features less their expected values, without the column of ages."""
        values, people = self._read(X)
        expected = self.design_.matrix(people.set_axis(["age"], axis=1), intercept=True) @ self.coef_
        return self._result(X, (values - expected).astype(values.dtype), people)


class VertexPLS(_Transformer):
    """Fuse several maps into one score at each vertex, with one-component partial least squares.

    A higher score means more like a case, or a higher ``y``. The scores of the training people separate the groups
    even in pure noise, so judge them only on other people, as ``cross_val_score`` does.

    Parameters
    ----------
    n_maps : int
        How many maps stand one after another in a row of ``X``.
    control : optional
        The value of ``y`` that marks a control. By default 0, or ``"CN"`` if ``y`` is text.

    Attributes
    ----------
    weights_ : numpy.ndarray of shape (n_maps, n_vertices)
        The weights of the standardised maps. They have length 1 at each vertex.

    Examples
    --------
    >>> X = np.hstack([cohort.get_map("thickness"), cohort.get_map("sulc")])
    >>> mp.VertexPLS(n_maps=2).fit_transform(X, cohort.scans["diagnosis"]).shape
    (60, 20484)
    """

    def __init__(self, n_maps: int, *, control: object = None) -> None:
        self.n_maps, self.control = n_maps, control

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    @property
    def _columns_out(self) -> pd.Index:
        return pd.RangeIndex(self.weights_.shape[1])

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Learn each vertex's weights."""
        values, _ = self._read(X, fitting=True)
        labels, maps = _labels(_required(self, y), values, self.control), as_tensor(_by_vertex(values, self.n_maps))
        spread, centre = torch.std_mean(maps, 2)
        scale, contrast = inverse_spread(spread, centre), as_float32(label_contrast(labels, np.ones(len(labels))))
        weights = pls_weights(maps.sub_(centre[..., None]) @ contrast * scale)
        self.mean_, self.scale_, self.weights_ = (each.numpy().T for each in (centre, scale, weights))
        return self

    def transform(self, X: Any) -> Table:
        """Each person's score at each vertex."""
        values, people = self._read(X)
        centred = values.reshape(len(values), *self.mean_.shape) - self.mean_
        return self._result(X, np.einsum("pmv,mv->pv", centred, self.scale_ * self.weights_), people)


def _required(estimator: BaseEstimator, y: ArrayLike | None) -> ArrayLike:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return y


class _SurfaceModel(_Step):
    """One fold of the command's chain, with everyone as its training people."""

    _outcome: ClassVar[Literal["classes", "number"]]

    def __init__(
        self,
        model: str = "linear",
        *,
        features: str = "thickness",
        template: Template | None = None,
        covariates: Sequence[str] | None = None,
        recipe: Mapping[str, Any] | None = None,
        random_state: int = 0,
    ) -> None:
        self.model, self.features, self.template = model, features, template
        self.covariates, self.recipe, self.random_state = covariates, recipe, random_state

    def _described_by(self, X: pd.DataFrame) -> Sequence[Column]:
        return _named(self.covariates, ("age", "sex", "site"), X)

    def _method(self) -> ModelSpec:
        known = [name for name, each in NETWORKS.items() if self.template or each.reads_supervertices]
        if self.model not in ["linear", *known]:
            hint = "" if self.template else " The other networks need a template."
            raise ValueError(f"model={self.model!r} is none of linear, {', '.join(known)}.{hint}")
        config = Config({"networks": dict(self.recipe or {})})
        return ModelSpec(self.model, FeatureSet.parse(self.features), config.recipe(self.model))

    def _maps(self, values: np.ndarray, method: ModelSpec) -> np.ndarray:
        maps = _by_vertex(values, len(method.feature_set.maps))
        if not self.template:
            return maps
        cortex = np.concatenate([side.cortex for side in self.template])
        if len(maps) != len(cortex):
            raise ValueError(
                f"X has {values.shape[1]:,} features, but {self.features} on {self.template.space} has "
                f"{maps.shape[1]} map(s) of {len(cortex):,} vertices. Join the maps with numpy.hstack."
            )
        return maps[cortex]

    def _fit(self, values: np.ndarray, people: pd.DataFrame, labels: np.ndarray) -> Self:
        method, everyone = self._method(), np.arange(len(labels))
        maps = self._maps(values, method)
        patches = Patches.make(self.template) if self.template else Patches.of_labels(np.arange(len(maps)))
        rules = FitRules(
            tuple(people),
            _categories(people),
            age_degree=int("age" in people),
            seed=self.random_state,
            outcome=self._outcome,
        )
        people, split = people.assign(label=labels), Split.testing("all", everyone[:0], everyone, everyone[:0])
        (fold,) = gather_folds(maps, method.feature_set, people, [split], rules, patches)
        with torch.random.fork_rng([]):  # the caller's random numbers are not ours to seed
            self.chain_ = fit_chain(method, fold, maps, people, patches).chain
        return self

    def _scores(self, X: Any) -> np.ndarray:
        values, people = self._read(X)
        return self.chain_.read(self._maps(values, self.chain_.method), people, explain=False).logits


class SurfaceClassifier(ClassifierMixin, _SurfaceModel):
    """Tell two groups apart with the linear model, SV-ViT or a rival network, trained as the command trains it.

    Parameters
    ----------
    model : str, default "linear"
        A value of ``--models`` that reads scans, such as ``"sv-vit"``.
    features : str, default "thickness"
        The feature set whose maps stand one after another in a row of ``X``, such as ``"mssm"``. The default suits
        any table with one value for each place.
    template : Template, optional
        ``cohort.template``, if ``X`` holds whole meshes as ``Cohort.get_map`` gives them. The cortex is then cut into
        supervertices. Without it, each place (such as a region) is one token.
    covariates : sequence of str, optional
        Columns of ``X`` that are held equal, so that the model does not learn from them. By default ``age``, ``sex``
        and ``site``, where ``X`` has them.
    recipe : dict, optional
        Keys of the ``--config`` file for a network, such as ``{"epochs": 10}``.
    random_state : int, default 0

    Attributes
    ----------
    classes_ : numpy.ndarray of shape (2,)
        The groups, in the order of the columns of ``predict_proba``.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.model_selection import cross_val_score
    >>> X = pd.DataFrame(cohort.get_map("thickness")).assign(age=cohort.scans["age"])
    >>> model = mp.SurfaceClassifier(template=cohort.template)
    >>> bool(cross_val_score(model, X, cohort.scans["diagnosis"], cv=3, scoring="roc_auc").mean() > 0.8)
    True
    """

    _outcome = "classes"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Train the model. ``y`` has two values; the controls are ``"CN"``, or else the one that sorts first."""
        values, people = self._read(X, fitting=True)
        y = check_array(column_or_1d(_required(self, y), warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) != 2:
            raise ValueError(f"Only binary classification is supported, and y has {len(self.classes_)} class(es).")
        self.control_ = self.classes_[int(self.classes_[1] == DEFAULT_GROUPS[1])]
        return self._fit(values, people, _labels(y, values, self.control_))

    def decision_function(self, X: Any) -> np.ndarray:
        """Each person's log odds of belonging to ``classes_[1]``."""
        return self._scores(X) * (1 if self.control_ == self.classes_[0] else -1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each person's probability of each of ``classes_``, as (n_people, 2)."""
        return CLASSES.link(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: Any) -> np.ndarray:
        """Each person's more probable group."""
        is_second = self.decision_function(X) > 0
        return self.classes_[is_second.astype(int)]


class SurfaceRegressor(RegressorMixin, _SurfaceModel):
    """Predict a number with the linear model, SV-ViT or a rival network, trained as the command trains it.

    Parameters
    ----------
    model, features, template, covariates, recipe, random_state
        As for `SurfaceClassifier`. To predict age, leave the column ``age`` out of ``X``.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> age = rng.uniform(20, 80, 200)
    >>> thickness = rng.normal(2.8 - 0.005 * age[:, None], 0.1, (200, 68))
    >>> model = mp.SurfaceRegressor().fit(thickness[:150], age[:150])
    >>> model.score(thickness[150:], age[150:]) > 0.9
    True
    """

    _outcome = "number"

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Train the model."""
        values, people = self._read(X, fitting=True)
        numbers = column_or_1d(_required(self, y), dtype=float, warn=True)
        return self._fit(values, people, _labels(numbers, values))

    def predict(self, X: Any) -> np.ndarray:
        """Each person's predicted value."""
        return self._scores(X)
