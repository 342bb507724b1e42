"""scikit-learn estimators: thin fronts on the same functions. They need the extra `sklearn`.

Each takes its function's options, and keeps the whole fit, with its inference, as `fit_`. A data
frame's text columns are factors, and `terms` is the right side of a formula in its columns.
`coef_` has an entry for each name in `get_feature_names_out()`.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import betahat
from betahat.core.arrays import Array, Floats
from betahat.core.errors import BetahatError, counted
from betahat.data.frames import library_of
from betahat.data.inputs import as_source
from betahat.formula.tree import Name
from betahat.results.linear import Linear
from betahat.results.tables import free_name

try:
    from sklearn import base, metrics, utils
    from sklearn.utils import metaestimators, multiclass, validation
except ImportError:
    raise BetahatError(
        "betahat.sklearn needs the extra 'sklearn': pip install 'betahat[sklearn]'."
    ) from None

# These name columns, which an estimator is not given.
_ROW_OPTIONS = ("weights", "offset", "trials", "cluster", "where", "by", "features", "positive")
_UNCLASSIFIED = "Some rows cannot be classified: they have NaN, or are not estimable."


def _front[Front: type](model: str) -> Callable[[Front], Front]:
    """Give a class the options of a model's function."""
    function = getattr(betahat, model)
    own = [
        p
        for p in list(inspect.signature(function).parameters.values())[2:]
        if p.name not in _ROW_OPTIONS
    ]
    own = [inspect.Parameter("terms", inspect.Parameter.KEYWORD_ONLY, default="."), *own]
    signature = inspect.Signature(
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD), *own]
    )

    def decorate(front: Any) -> Any:
        def initialise(self: Any, **given: Any) -> None:
            bound = signature.bind(self, **given)
            bound.apply_defaults()
            vars(self).update(bound.kwargs)

        initialise.__signature__ = signature  # type: ignore[attr-defined]
        front.__init__, front.model = initialise, model
        front.__doc__ = f"`betahat.{model}`: {function.__doc__.splitlines()[0]}"
        return front

    return decorate


class _Estimator(base.BaseEstimator):
    model: ClassVar[str]
    several_responses: ClassVar[bool] = False
    takes_sparse: ClassVar[bool] = True
    terms: str

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.target_tags.multi_output = (
            self.takes_sparse,
            self.several_responses,
        )
        tags.input_tags.allow_nan = getattr(self, "impute", None) is not None
        return tags

    def _columns(self, x: Any, reset: bool) -> dict[str, Any]:
        """Gaps are refused, as scikit-learn's are, unless they are to be filled."""
        gaps = getattr(self, "impute", None) is not None
        if library_of(x) in ("pandas", "polars") and hasattr(x, "columns"):
            validation.validate_data(self, x, reset=reset, skip_check_array=True)
            if hasattr(self, "feature_names_in_"):
                return dict(
                    zip(self.feature_names_in_, (x[name] for name in x.columns), strict=True)
                )
        options = {"accept_sparse": self.takes_sparse and "csr", "ensure_min_samples": 1 + reset}
        # A fit finds gaps for itself, without a scan.
        finite = "allow-nan" if gaps else not (reset and type(x) is np.ndarray and x.size > 10_000)
        x = validation.validate_data(self, x, reset=reset, ensure_all_finite=finite, **options)
        if hasattr(self, "feature_names_in_"):
            return dict(zip(self.feature_names_in_, x.T, strict=True))
        return {"X": x}

    def _fit(self, x: Any, y: Any, sample_weight: Any) -> None:
        data, options, left = self._columns(x, reset=True), self.get_params(), ""
        if y is not None:
            name = free_name("y", data)
            data[name], left = y, Name(name).text
        if sample_weight is not None:
            options["weights"] = free_name("weight", data)
            data[options["weights"]] = validation._check_sample_weight(
                sample_weight, x if y is None else y, ensure_non_negative=True
            )
        source = as_source(data)
        # Every feature is an input, even one that is named like a stored index.
        source.unlisted = frozenset()
        fit = getattr(betahat, self.model)(f"{left} ~ {options.pop('terms')}", source, **options)
        if missing := [note.message for note in fit.notes if note.kind == "missing"]:
            raise BetahatError(
                f"Input contains NaN. {missing[0]} Fill them, or pass impute='mean'."
            )
        self.fit_ = fit

    def _fitted(self) -> Any:
        validation.check_is_fitted(self)
        return self.fit_

    def _get_input_names(self) -> list[str]:
        default = [f"x{index}" for index in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", default))

    def _align(self, values: Floats) -> tuple[list[str], Floats]:
        """Name the columns of `values`, which has one for each design column but the intercept.

        If each is an input column, they are put in the input's order, with 0 for an unused input.
        """
        design, inputs = self._fitted().design, self._get_input_names()
        names = design.coding.names[int(design.spec.intercept) :]
        if not hasattr(self, "feature_names_in_"):
            names = [re.sub(r"\bX\[(\d+)\]", r"x\1", name) for name in names]
        indices = {name: index for index, name in enumerate(inputs)}
        if not indices.keys() >= set(names):
            return names, values
        aligned = np.zeros((len(values), len(inputs)))
        aligned[:, [indices[name] for name in names]] = values
        return inputs, aligned


class _Supervised(_Estimator):
    def _get_coefficients(self) -> Floats:
        """Those that predict: a row for each output, and a column for each design column."""
        fit = self._fitted()
        if self.model == "last_layer" or not isinstance(fit.predictor, Linear):
            raise AttributeError(
                f"This {self.model} has no one set of coefficients. See fit_.terms."
            )
        return fit.predictor.coefficients

    def _is_flat(self) -> bool:
        """Whether a single row of coefficients is given as a vector."""
        return False

    @property
    def coef_(self) -> Floats:
        values = self._get_coefficients()
        slopes = self._align(values[:, int(self.fit_.design.spec.intercept) :])[1]
        return slopes[0] if len(slopes) == 1 and self._is_flat() else slopes.copy()

    @property
    def intercept_(self) -> Any:
        values = self._get_coefficients()
        intercepts = (
            values[:, 0].copy() if self.fit_.design.spec.intercept else np.zeros(len(values))
        )
        return intercepts[0] if len(intercepts) == 1 and self._is_flat() else intercepts

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The name of each column of `coef_`."""
        spec, layout = self._fitted().design.spec, self.fit_.design.layout
        given = validation._check_feature_names_in(self, input_features)
        renamed = dict(zip(self._get_input_names(), given, strict=True))
        names = self._align(np.zeros((0, layout.predictors - spec.intercept)))[0]
        return np.array([renamed.get(name, name) for name in names], object)

    def _require_target(self, y: Any) -> None:
        if y is None:
            raise BetahatError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def _encode_classes(self, y: Any) -> tuple[Array, Array]:
        """The sorted classes, and each row's index among them."""
        self._require_target(y)
        y = validation.check_array(
            validation.column_or_1d(y, warn=True), ensure_2d=False, dtype=None
        )
        multiclass.check_classification_targets(y)
        return np.unique(y, return_inverse=True)


class _Regressor(base.RegressorMixin, _Supervised):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        self._require_target(y)
        y = validation.check_array(y, ensure_2d=False, input_name="y")
        # As booleans, they would be classes.
        y = y.astype(float) if y.dtype == bool else y
        self._fit(
            X, y if self.several_responses else validation.column_or_1d(y, warn=True), sample_weight
        )
        self.column_y_ = self.several_responses and y.ndim == 2
        return self

    def predict(self, X: Any) -> Array:
        found = self._fitted().predict(self._columns(X, reset=False))
        return found.reshape(len(found), -1) if self.column_y_ else found

    def _is_flat(self) -> bool:
        return not self.column_y_


class _FamilyEstimator(_Regressor):
    """A regressor or, with family="binomial", a classifier of two classes."""

    family: str

    def _is_classifier(self) -> bool:
        return isinstance(self.family, str) and self.family == "binomial"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if self._is_classifier():
            tags.estimator_type, tags.regressor_tags = "classifier", None
            tags.classifier_tags = utils.ClassifierTags(multi_class=False)
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        if not self._is_classifier():
            self.__dict__.pop("classes_", None)
            return super().fit(X, y, sample_weight)
        self._require_target(y)
        utils.assert_all_finite(y, input_name="y")
        if multiclass.type_of_target(y, "y", raise_unknown=True) == "continuous":
            raise BetahatError(
                "family='binomial' classifies, but y is continuous. For proportions, use "
                "family='quasibinomial'."
            )
        classes, codes = self._encode_classes(y)
        if len(classes) != 2:
            raise BetahatError(
                f"Only binary classification is supported with family='binomial', but y has "
                f"{counted(len(classes), 'class')}.{' Use Classifier.' * (len(classes) > 2)}"
            )
        super().fit(X, codes, sample_weight)
        self.classes_ = classes
        return self

    def _is_flat(self) -> bool:
        return not self._is_classifier()

    @metaestimators.available_if(_is_classifier)
    def predict_proba(self, X: Any) -> Floats:
        probabilities = super().predict(X)
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: Any) -> Array:
        if not self._is_classifier():
            return super().predict(X)
        probabilities = super().predict(X)
        if np.isnan(probabilities).any():
            raise BetahatError(_UNCLASSIFIED)
        return self.classes_[(probabilities > 0.5).astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy for a classifier, and otherwise R-squared."""
        metric = metrics.accuracy_score if self._is_classifier() else metrics.r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))


class _Transformer(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, _Estimator):
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        self._fit(X, None, sample_weight)
        self._n_features_out = len(self.fit_.variances)
        return self

    def transform(self, X: Any) -> Floats:
        return self._fitted().transform(self._columns(X, reset=False))

    def inverse_transform(self, X: Any) -> Floats:
        rows = self._fitted().inverse_transform(X)
        names, aligned = self._align(rows)
        return aligned if len(names) == rows.shape[1] else rows

    @property
    def components_(self) -> Floats:
        names, loadings = self._align(self._fitted().loadings.T)
        if names != self._get_input_names():
            raise AttributeError(
                "The loadings are on columns derived from the input, so components_ would not "
                "line up with it. fit_.terms has them by name."
            )
        return loadings

    @property
    def explained_variance_(self) -> Floats:
        return self._fitted().variances


@_front("classify")
class Classifier(base.ClassifierMixin, _Supervised):
    method: str

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        classes, codes = self._encode_classes(y)
        self._fit(X, codes, sample_weight)
        self.classes_ = classes[self.fit_.classes]
        return self

    def predict(self, X: Any) -> Array:
        codes = self._fitted().predict(self._columns(X, reset=False))
        if codes.dtype == object:
            raise BetahatError(_UNCLASSIFIED)
        return self.classes_[np.searchsorted(self.fit_.classes, codes)]

    @metaestimators.available_if(lambda self: self.method == "logistic")
    def predict_proba(self, X: Any) -> Floats:
        fit = self._fitted()
        return fit.augment(self._columns(X, reset=False), unseen="error")[
            fit.detail_names
        ].to_numpy(writable=True)

    def _get_coefficients(self) -> Floats:
        """A row for each of `classes_`, whose largest output wins. Two classes have one row, whose
        output is positive for the second."""
        values, count = super()._get_coefficients(), len(self.classes_)
        if self.method == "logistic":
            return values if count == 2 else np.vstack([np.zeros(values.shape[1]), values])
        if self.method == "multi_response":
            return np.diff(values, axis=0) if count == 2 else values
        raise AttributeError(
            f"method={self.method!r} has no coefficients for each class. See fit_.terms."
        )


@_front("ols")
class LinearRegression(_Regressor):
    several_responses = True


@_front("glm")
class GLM(_FamilyEstimator):
    pass


@_front("ridge")
class Ridge(_FamilyEstimator):
    pass


@_front("lasso")
class Lasso(_FamilyEstimator):
    pass


@_front("elastic_net")
class ElasticNet(_FamilyEstimator):
    pass


@_front("pcr")
class PCR(_Regressor):
    several_responses = True


@_front("pls")
class PLS(_Regressor):
    several_responses = True


@_front("select")
class SubsetRegression(_Regressor):
    takes_sparse = False

    def _columns(self, x: Any, reset: bool) -> dict[str, Any]:
        """Each of an array's columns is a term of its own."""
        found = super()._columns(x, reset)
        return (
            found
            if hasattr(self, "feature_names_in_")
            else {f"x{j}": own for j, own in enumerate(found["X"].T)}
        )


@_front("robust")
class RobustRegression(_Regressor):
    pass


@_front("quantile")
class QuantileRegression(_Regressor):
    pass


@_front("model_tree")
class ModelTree(_Regressor):
    takes_sparse = False


@_front("last_layer")
class LastLayer(_Regressor):
    pass


@_front("pca")
class PCA(_Transformer):
    pass


@_front("kernel_pca")
class KernelPCA(_Transformer):
    pass


@_front("autoencoder")
class Autoencoder(_Transformer):
    pass
