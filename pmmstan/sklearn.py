"""Estimators for scikit-learn's pipelines and cross-validation. They require `pip install scikit-learn`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import assert_all_finite, check_consistent_length, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    error.msg = f"pmmstan.sklearn needs scikit-learn ({error}). Run `pip install --upgrade scikit-learn`."
    raise

from pmmstan import families
from pmmstan.data.interop import normalize_dtype
from pmmstan.data.row_selection import issue_warning
from pmmstan.data.table import convert_column, convert_to_frame, format_row_labels, infer_column_kind, is_table
from pmmstan.errors import DataError, ModelError, PosteriorError
from pmmstan.families.links import get_per_trial_family
from pmmstan.fit import Fit
from pmmstan.formula.quoting import quote_column_name
from pmmstan.model import Model
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.threads import configure_numerics

_COLLINEARITY_TOLERANCE = 1e-7  # residual norm, given the earlier columns, relative to the column's norm
_MIN_RELATIVE_SIGMA = 1e-9  # times max(abs(y)); used if the estimate of sigma is 0


class _Estimator(BaseEstimator):
    """Parameters
    ----------
    formula
        The right-hand side of a formula, such as "age + C(site)". By default every column is a term, except numeric
        columns collinear with earlier ones, such as the last of a one-hot encoding. An array's columns are x0, x1, ...
    family, prior, link, target, solver, formulas
        As for `Model`.
    engine
        As for `Model.fit`.
    random_state
        The source of the fit's seed, as elsewhere in scikit-learn.

    Attributes
    ----------
    fit_
        The `Fit`, which provides intervals, statuses and checks.
    """

    fit_: Fit

    def __init__(
        self,
        formula: str | None = None,
        *,
        family: Any = None,
        prior: str = "pmm",
        link: str | None = None,
        target: Any = None,
        solver: str = "auto",
        formulas: Mapping[str, str] | None = None,
        engine: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.formula, self.family, self.prior, self.link, self.target = formula, family, prior, link, target
        self.solver, self.formulas, self.engine, self.random_state = solver, formulas, engine, random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def _start_fit(self, X: Any) -> pd.DataFrame:
        """Return `X` validated, after discarding any earlier fit, which would be stale if this one fails."""
        self.__dict__.pop("fit_", None)
        return self._validate_features(X, reset=True)

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        frame = convert_to_frame(X) if is_table(X) else None
        if frame is not None and (
            self.formula is not None or any(infer_column_kind(values) != "number" for _, values in frame.items())
        ):
            validate_data(self, frame, reset=reset, skip_check_array=True)
            return frame.reset_index(drop=True)
        values = validate_data(self, X, reset=reset, dtype=float, ensure_min_samples=1 + reset)
        names = getattr(self, "feature_names_in_", [f"x{k}" for k in range(values.shape[1])])
        return pd.DataFrame(values, columns=names)

    def _fit_model(self, frame: pd.DataFrame, y: Any, family: Any) -> Self:
        check_consistent_length(frame, y)
        response_name = "y" + "_" * max((len(column) for column in frame if column.rstrip("_") == "y"), default=0)
        right_hand_side = (
            " + ".join(map(quote_column_name, _select_independent_columns(frame))) or "1"
            if self.formula is None
            else self.formula.strip().lstrip("~")
        )
        options = {"prior": self.prior, "link": self.link, "target": self.target, "solver": self.solver}
        model = Model(f"{response_name} ~ {right_hand_side}", family=family, formulas=self.formulas, **options)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self.fit_ = model.fit(frame.assign(**{response_name: y}), seed=seed, engine=self.engine)
        return self

    def _predict_means(self, X: Any) -> Array:
        """Return the predictive means, with one row per row of `X`, and one column per level or a single column."""
        check_is_fitted(self)
        frame, fitted = self._validate_features(X, reset=False), self.fit_._fitted
        with configure_numerics():
            targets = fitted.select_estimand(frame)
            table = fitted.build_predictor(0.5, "calibrated", include_observations=False).predict_rows(targets)
        means, statuses = (
            np.broadcast_to(
                table[name].to_numpy().reshape(-1, targets.rows.level_count), (len(frame), targets.rows.level_count)
            )
            for name in ("mean", "status")
        )
        if (is_missing := np.asarray(np.isnan(means).any(1))).any():
            raise DataError(
                f"There is no prediction for {format_row_labels(frame.index, is_missing)}: fit_.predict(X) says why."
            )
        if (is_flagged := statuses != "ok").any():
            issue_warning(
                "The prediction's status is not 'ok' in "
                f"{format_row_labels(frame.index, is_flagged.any(1))}. The first is "
                f"{statuses[is_flagged][0]!r}; fit_.predict(X) gives each row's."
            )
        return means.copy()


def _select_independent_columns(frame: pd.DataFrame) -> list[str]:
    """Return the names of the columns that are neither constant nor collinear with earlier numeric columns."""
    numeric_names = [name for name, values in frame.items() if infer_column_kind(values) == "number"]
    centred = np.nan_to_num((frame[numeric_names] - frame[numeric_names].mean()).to_numpy(dtype=float, na_value=np.nan))
    basis, collinear_names = np.zeros((len(frame), 0)), set()
    for name, column in zip(numeric_names, centred.T, strict=True):
        residual = column - basis @ (basis.T @ column)
        if frame[name].nunique() < 2 or np.linalg.norm(residual) <= _COLLINEARITY_TOLERANCE * np.linalg.norm(column):
            collinear_names.add(name)
        else:
            basis = np.column_stack([basis, residual / np.linalg.norm(residual)])
    return [name for name in frame if name not in collinear_names and frame[name].nunique() > 1]


class PmmRegressor(RegressorMixin, _Estimator):
    __doc__ = f"Predictive means under a matching prior. The default family is normal.\n\n{_Estimator.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model to the features `X` and the numeric response `y`, and return self."""
        frame, y = self._start_fit(X), _validate_response(self, y).astype(float)
        if _get_level_kind(self.family):
            raise ModelError("An ordinal or categorical family predicts a probability per level. Use PmmClassifier.")
        try:
            return self._fit_model(frame, y, self.family or "normal")
        except PosteriorError:
            if self.family is not None:
                raise
            # The normal means do not depend on sigma, so fix it to predict a response with zero residuals.
            return self._fit_model(frame, y, families.Normal(sigma=_MIN_RELATIVE_SIGMA * (np.abs(y).max() or 1.0)))

    def predict(self, X: Any) -> Array:
        """Return the predictive mean for each row of `X`."""
        return self._predict_means(X)[:, 0]


class PmmClassifier(ClassifierMixin, _Estimator):
    __doc__ = f"Class probabilities. The default family is Bernoulli or categorical.\n\n{_Estimator.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model to the features `X` and the class labels `y`, and return self."""
        frame, labels = self._start_fit(X), _validate_response(self, y)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError(f"A classifier needs two classes or more, but y has only one class: {self.classes_[0]!r}.")
        is_binary = self.family is not None and get_per_trial_family(families.resolve_family(self.family)).support == (
            0,
            1,
        )
        is_supported = _get_level_kind(self.family) or (
            is_binary and families.resolve_family(self.family).discrete and len(self.classes_) == 2
        )
        if self.target is not None or not (self.family is None or is_supported):
            raise ModelError(
                "A classifier takes no target. Its family is 'ordinal', 'categorical' or, for two classes, 'bernoulli'."
            )
        # An ordinal model uses the declared order of the labels.
        categorical_dtype = _get_categorical_dtype(y)
        order = list(self.classes_ if categorical_dtype is None else categorical_dtype.categories)
        is_ordinal = _get_level_kind(self.family) == "ordered"
        self.ranks_ = (
            np.argsort(np.argsort([order.index(label) for label in self.classes_]))
            if is_ordinal
            else np.arange(len(self.classes_))
        )
        if (
            is_ordinal
            and infer_column_kind(pd.Series(labels)) == "text"
            and (categorical_dtype is None or not categorical_dtype.ordered)
        ):
            raise DataError(
                "An ordinal model needs y in order: numbers, an ordered pandas categorical or a Polars Enum."
            )
        return self._fit_model(
            frame, self.ranks_[codes], self.family or ("bernoulli" if len(self.classes_) == 2 else "categorical")
        )

    def predict_proba(self, X: Any) -> Array:
        """Return the predictive probabilities for each row of `X`, with columns in the order of `classes_`."""
        means = self._predict_means(X)
        return np.hstack([1 - means, means]) if means.shape[1] == 1 else means[:, self.ranks_]

    def predict(self, X: Any) -> Array:
        """Return the most probable class for each row of `X`."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]


def _validate_response(estimator: BaseEstimator, y: Any) -> Array:
    if y is None:
        raise DataError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    assert_all_finite(y, input_name="y")
    return y


def _get_categorical_dtype(y: Any) -> pd.CategoricalDtype | None:
    """Return the categories that `y` declares, in pandas, Polars or Arrow; None if it declares none."""
    values = convert_to_frame(y).iloc[:, 0] if is_table(y) else convert_column(y)
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        dtype = normalize_dtype(pd.Series(values)).dtype
        return dtype if isinstance(dtype, pd.CategoricalDtype) else None
    return None


def _get_level_kind(family: Any) -> str | None:
    metadata = None if family is None else families.resolve_family(family).metadata.regression
    return None if metadata is None else metadata.level_kind
