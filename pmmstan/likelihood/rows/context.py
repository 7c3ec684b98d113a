"""The results of the stages that precede the estimands and the program of a model with linear predictors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import Matching
from pmmstan.derive import RegressionDerivation
from pmmstan.families.family import Family
from pmmstan.families.links import LINKS
from pmmstan.likelihood.rows.censored_priors import PseudoEventFactor
from pmmstan.likelihood.rows.estimate import RowEstimate
from pmmstan.likelihood.rows.likelihood import RowLikelihood, compute_partial_expansion
from pmmstan.likelihood.rows.moments import MeanExistence
from pmmstan.likelihood.rows.prior import RowPrior
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.numerics.arrays import Array
from pmmstan.priors.regression import LEVERAGE_SUM
from pmmstan.spec import Spec


@dataclass(frozen=True, eq=False, kw_only=True)
class RowMatching(Matching):
    """The expansion points of a model with linear predictors."""

    estimate: RowEstimate
    prior: RowPrior
    has_exact_prior: bool  # whether the uncensored model's prior is in closed form

    def build_tilt_point(self) -> ExpansionPoint:
        estimate, prior, likelihood = self.estimate, self.prior, self.estimate.likelihood
        if (
            estimate.unseparated_estimate is not None
            and estimate.unseparated_estimate.point is not None
            and estimate.separation is not None
        ):
            return self._expand_unseparated(
                estimate.unseparated_estimate.likelihood,
                estimate.unseparated_estimate.point,
                estimate.separation.unseparated_point,
            )
        parameters, predictor_count, prior_hessian = (
            self.central_parameters,
            likelihood.model.predictor_count,
            np.zeros(1),
        )
        censoring, is_observed = likelihood.design.censoring, self.prior_name == "pmm"
        if prior.sech_prior is not None and estimate.can_diverge:
            # The MLE can be next to a bound. The mode, within O(1/n) of it, is not.
            parameters, prior_hessian = prior.center_parameters, prior.sech_prior(prior.normal_approximation.point)[2]
        elif censoring and censoring.kind_masks["exact"].all() and self.has_exact_prior:
            is_observed = False
        elif estimate.parameters is not None and np.isinf(estimate.parameters[-1]):
            predictor_count -= 1  # at the Poisson limit the size has no curvature
        point = likelihood.to_points(parameters)
        if is_observed and (expansion := compute_partial_expansion(likelihood, point, predictor_count, prior_hessian)):
            return prior.add_gradient(likelihood.build_expansion_point(parameters, expansion))
        is_central = parameters is self.central_parameters or estimate.parameters is None
        return prior.add_gradient(self.central_point if is_central else likelihood.expand_at(parameters))

    def _expand_unseparated(self, unseparated: RowLikelihood, point: Array, fitted: ExpansionPoint) -> ExpansionPoint:
        """The pseudo-event factor integrates to a constant, so the `unseparated` rows are matched on their own."""
        likelihood, mode = self.estimate.likelihood, self.prior.normal_approximation.point
        observed = unseparated.compute_observed_expansion(point) if self.prior_name == "pmm" else None
        prior = replace(
            self.prior, terms=tuple(term for term in self.prior.terms if not isinstance(term, PseudoEventFactor))
        )
        embedding = likelihood.inverse_basis @ unseparated.basis
        gradient = (
            prior(mode + embedding @ (point - unseparated.inverse_basis @ likelihood.basis @ mode))[1] @ embedding
        )
        return replace(fitted, expansion=observed or fitted.expansion, prior_gradient=gradient)

    @property
    def bias_point(self) -> ExpansionPoint | None:
        separation = self.estimate.separation
        return separation.unseparated_point if separation and self.is_bias_known else super().bias_point

    @cached_property
    def mean_existence(self) -> MeanExistence:
        """The existence checks for posterior means under the base prior."""
        prior, model = self.prior, self.prior.likelihood.model
        assert isinstance(model, FamilyRows)
        terms = prior.determinant, prior.determinant_power, float(prior.expr.coeff(LEVERAGE_SUM)), prior.sech_prior
        return MeanExistence(prior.likelihood, model.geometry, prior.normal_approximation.point, *terms)


@dataclass(frozen=True, eq=False)
class RowContext:
    """The derivation, estimate and priors that the estimands and the program of one model share."""

    spec: Spec
    derivation: RegressionDerivation
    constants: Mapping[sp.Basic, Any]  # of the family and the target
    matching: RowMatching
    interval_prior: RowPrior

    @property
    def estimate(self) -> RowEstimate:
        return self.matching.estimate

    @property
    def likelihood(self) -> RowLikelihood:
        return self.estimate.likelihood

    @property
    def family(self) -> Family:
        model = self.likelihood.model
        return model.family if isinstance(model, FamilyRows) else self.spec.family

    @property
    def is_link_bounded(self) -> bool:
        """Whether the linear predictor must be positive."""
        return LINKS[str(self.spec.link)].min_eta is not None
