"""The Stan program of a model with linear predictors. It does not depend on the formula or the data set."""

import sympy as sp

from pmmstan.codegen.builder import INPUTS_PLACEHOLDER, ProgramBuilder, describe_distribution
from pmmstan.codegen.censoring import CensoringWriter
from pmmstan.codegen.names import NameRegistry
from pmmstan.codegen.printer import Scope, get_arguments
from pmmstan.codegen.program import StanProgram
from pmmstan.codegen.regression_likelihood import add_likelihood
from pmmstan.derivation.averages import POINT_WEIGHT, ROW_WEIGHT, to_column
from pmmstan.derivation.rows import LINK_SCALE, GlmTerms, RowGeometry
from pmmstan.derivation.symbolic_target import VALUE
from pmmstan.families.links import LINKS
from pmmstan.priors import weights
from pmmstan.priors.regression import LEVERAGE_SUM, LOG_DETERMINANT, RegressionPrior
from pmmstan.spec import Spec
from pmmstan.symbolic.nodes import Column, RowSum, is_elementary

ROW_MEAN_DESCRIPTION = "row i's mean is the average of target_new[i], weighted by exp(log_weight + log_weight_new[i])."
_AGGREGATE_MEAN_DESCRIPTION = "the overall mean is the average of target_value, weighted by exp(log_weight)."
_CURVATURE_WEIGHT = Column("log_det_bend")
_RESERVED_NAMES = """D beta offsets eta_new X_new offset_new X_points offset_points log_det_slope log_det_centre
defer_determinant report_weights leverage_sum target_column log_det_information N_distinct eta_points residual W
log_det_tangent N_bend anchors positive_rows zero_rows N_positive N_zero exact_rows above_rows below_rows between_rows
loose_rows half_event_share window_low window_high window_weight log_window hidden P_sparse X_sparse sparse_columns"""


def build_predictor_suffixes(geometry: RowGeometry) -> dict[int, str]:
    """Return the suffix of the Stan variables `X`, `P` and `beta` for each predictor with a formula, by index."""
    names = NameRegistry()
    return {
        k: f"_{names.allocate_name(p.name)}" * (k > 0) for k, p in enumerate(geometry.predictors) if not p.is_constant
    }


def generate_regression_program(spec: Spec, geometry: RowGeometry, prior: RegressionPrior) -> StanProgram:
    result_description = (
        ROW_MEAN_DESCRIPTION
        if spec.each_row
        else _AGGREGATE_MEAN_DESCRIPTION + f" Otherwise {ROW_MEAN_DESCRIPTION}" * spec.has_predictors
    )
    predictor_equations = [
        f"{geometry.symbols[k]} = X{suffix} * beta{suffix} + offsets{suffix}"
        for k, suffix in build_predictor_suffixes(geometry).items()
    ]
    model_description = describe_distribution(geometry.family) + f", where {' and '.join(predictor_equations)}" * bool(
        predictor_equations
    )
    model_description += ". Some rows may be censored or truncated" * bool(spec.censoring)
    writer = _RegressionWriter(ProgramBuilder(spec, model_description, prior.solution, result_description), geometry)
    parameters = writer.add_parameters(requires_positive_eta=LINKS[str(spec.link)].min_eta is not None)
    writer.add_prior(prior)
    censored_statements = []
    if spec.censoring and geometry.censoring_terms:
        censoring_writer = CensoringWriter(writer.builder, geometry, geometry.censoring_terms, spec.censoring)
        writer.add_lines("model", *censoring_writer.build_half_event_statements())
        censored_statements = censoring_writer.build_likelihood_statements()
    add_likelihood(writer.builder, geometry, censored_statements)
    writer.add_predictions(spec, prior)
    return writer.builder.build_program(parameters, ["N", "N_points"])


def add_standardized_parameters(builder: ProgramBuilder) -> None:
    """Declare the sampled vector z and its affine map to the unconstrained parameters."""
    add = builder.blocks.add_lines
    add("data", "int<lower=1> D;  // parameters in all", "// Stan samples z, which is near a standard normal")
    add("data", "vector[D] centre;", "matrix[D, D] spread;")
    add("parameters", "vector[D] z;")
    add("transformed parameters", "vector[D] free = centre + spread * z;  // on the link scales")


class _RegressionWriter:
    """Writes the parameters, the prior and the predictions of a regression program."""

    def __init__(self, builder: ProgramBuilder, geometry: RowGeometry) -> None:
        self.builder, self.geometry, self.suffixes = builder, geometry, build_predictor_suffixes(geometry)
        self.functions, self.add_lines = builder.functions, builder.blocks.add_lines
        for name in _RESERVED_NAMES.split():
            self.functions.names.allocate_name(name)
        # Register the columns first, so that they get the unsuffixed names instead of their scalar symbols.
        for symbol in (ROW_WEIGHT, to_column(geometry.y), to_column(geometry.v), *geometry.symbols):
            self.functions.get_identifier(symbol)
        self.functions.predictors = {geometry.symbols[k] for k in self.suffixes}
        self.link_scale_arguments: list[str] = []
        self.determinant_correction: list[str] = []

    def add_parameters(self, requires_positive_eta: bool) -> list[str]:
        """Declare the design matrices and the parameters, and return the Stan names of the parameters."""
        self.add_lines("data", "int<lower=1> N;")
        for suffix in self.suffixes.values():
            self.add_lines(
                "data", f"int<lower=1> P{suffix};", f"matrix[N, P{suffix}] X{suffix};", f"vector[N] offsets{suffix};"
            )
        self.add_lines("data", INPUTS_PLACEHOLDER)
        add_standardized_parameters(self.builder)
        size_variables: list[str] = []
        names: list[str] = []
        constant_count = 0
        for k, predictor in enumerate(self.geometry.predictors):
            name, start_index = (
                self.functions.get_identifier(predictor.symbol),
                " + ".join([*size_variables, str(constant_count + 1)]),
            )
            if predictor.is_constant:
                scope = Scope(self.functions, substitutions={LINK_SCALE: f"free[{start_index}]"})
                self.add_lines(
                    "transformed parameters", f"real {name} = {scope.print_expression(predictor.from_link_scale)};"
                )
                self.link_scale_arguments.append(f"segment(free, {start_index}, 1), [1.0]'")
                constant_count, names = constant_count + 1, [*names, name]
                continue
            suffix = self.suffixes[k]
            self.add_lines(
                "transformed parameters", f"vector[P{suffix}] beta{suffix} = segment(free, {start_index}, P{suffix});"
            )
            if not (self.geometry.glm and self.geometry.glm.is_least_squares):
                self.add_lines(
                    "model",
                    *([f"vector[N] {name} = {self._print_predictor(k)};"] if k else self._add_main_predictor(name)),
                )
            self.link_scale_arguments.append(f"{name}, weight")
            size_variables, names = [*size_variables, f"P{suffix}"], [*names, f"beta{suffix}"]
        if requires_positive_eta:
            self.add_lines("model", 'if (min(eta) <= 0) reject("this link needs a positive linear predictor");')
        return names

    def add_prior(self, prior: RegressionPrior) -> None:
        glm, lines = prior.glm, self._build_prior_statements(prior.base)
        if prior.samples_aggregate_weight:
            value = Scope(self.functions).print_expression(self.geometry.aggregate_target.guarded_value)
            lines.append(f"target += {self._define_aggregate_weight(prior, value)};")
        if prior.has_interval_prior:
            self.add_lines(
                "data", "int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals"
            )
            lines = [
                "if (for_intervals) {",
                *self._build_prior_statements(prior.interval_prior),
                "} else {",
                *lines,
                "}",
            ]
        if prior.base.has(LEVERAGE_SUM):
            self.add_lines("data", "vector[P] leverage_sum;  // X' times the least-squares leverages")
        if self.geometry.glm is None:
            self.add_lines("data", f"array[{len(self.link_scale_arguments)}] vector[3] anchors;  // for each predictor")
            lines += [
                f"target += log_anchor({code}, anchors[{k}]);" for k, code in enumerate(self.link_scale_arguments, 1)
            ]
        if glm is not None and (glm.has_variable_weight or (glm.is_least_squares and self.geometry.glm)):
            self.add_lines("transformed data", "matrix[N, P] Z = X * spread[:P, :P];")
        if glm is not None and glm.has_variable_weight:
            lines = [*self._add_determinant(glm, prior), *lines]
        self.add_lines("model", "", "// Prior", *lines)

    def _build_prior_statements(self, base_prior: sp.Expr) -> list[str]:
        substitutions = {LOG_DETERMINANT: "log_det", LEVERAGE_SUM: "dot_product(leverage_sum, beta)"}
        if not is_elementary(base_prior):
            name = self.functions.names.get_or_allocate(base_prior, "log_base_prior")
            return [
                "target += "
                f"{self.builder.define_and_call(name, 'On the link scales', base_prior, Scope(self.functions))};"
            ]
        code = Scope(self.functions, substitutions=substitutions).print_expression(base_prior)
        return ["// Flat on the link scales" if base_prior == 0 else f"target += {code};  // on the link scales"]

    def _add_determinant(self, glm: GlmTerms, prior: RegressionPrior) -> list[str]:
        """Define the log determinant of the information and its surrogate. Return the statements that set `log_det`."""
        geometry = self.geometry
        weight = ROW_WEIGHT * glm.working_weight.xreplace({geometry.v: to_column(geometry.v)})
        vectors = [geometry.eta, ROW_WEIGHT, to_column(geometry.v)]
        scope = Scope(self.functions, "log_det_information", vectors=vectors)
        (code,) = scope.print_expressions([weight])
        self.determinant_arguments = get_arguments(weight)
        self.functions.define_function(
            "real",
            "log_det_information",
            "log det(X'WX), the information's determinant, up to a constant",
            ["data matrix Z", *self.functions.declare_arguments(self.determinant_arguments, vectors)],
            [
                *scope.lines,
                f"vector[rows(Z)] W = {code};",
                "return log_determinant(Z' * (rep_matrix(W, cols(Z)) .* Z));",
            ],
        )
        size_variable = "D" if glm.working_weight.has(glm.dispersion) else "P"
        self.add_lines(
            "data",
            "// For large data the sampler uses the tangent of log det(X'WX), and log_weight holds the rest",
            "int<lower=0, upper=1> defer_determinant;",
            "real log_det_centre;",
            f"vector[{size_variable}] log_det_slope;",
        )
        self.add_lines(
            "transformed parameters",
            f"real log_det_tangent = log_det_centre + dot_product(log_det_slope, z[:{size_variable}]);",
        )
        powers = [
            Scope(self.functions).print_expression(base_prior.coeff(LOG_DETERMINANT))
            for base_prior in (prior.interval_prior, prior.base)
        ]
        power = powers[0] if powers[0] == powers[1] else f"(for_intervals ? {powers[0]} : {powers[1]})"
        exact_log_det = self._print_log_determinant("eta")
        lines, curvature_statement = [f"real log_det = defer_determinant ? log_det_tangent : {exact_log_det};"], ""
        if glm.log_weight_derivatives[1] != 0:
            self.add_lines(
                "data", "int<lower=0, upper=N> N_bend;  // N if rare levels bend that tangent, and otherwise 0"
            )
            self.add_lines("data", "vector[N_bend] log_det_bend;  // each row's share of the bend")
            curvature_correction = RowSum(
                glm.log_weight.xreplace({geometry.v: to_column(geometry.v)}), _CURVATURE_WEIGHT
            )
            code = Scope(
                self.functions,
                substitutions={_CURVATURE_WEIGHT: _CURVATURE_WEIGHT.name},
                vectors=[*vectors, _CURVATURE_WEIGHT],
            ).print_expression(curvature_correction)
            lines.append(f"if (N_bend > 0) log_det += {code};")
            curvature_statement = f"if (N_bend > 0) log_weight -= {power} * ({code});"
        correction_statement = f"log_weight += {power} * ({exact_log_det} - log_det_tangent);"
        self.determinant_correction = [
            "if (defer_determinant) {",
            f"vector[N] eta = {self._print_predictor(0)};",
            correction_statement,
            *[curvature_statement] * bool(curvature_statement),
            "}",
        ]
        return lines

    def _add_main_predictor(self, name: str) -> list[str]:
        """Declare the sparse form of X, and return the statements that compute the first predictor from either form."""
        self.add_lines(
            "data",
            "// Where many levels leave X mostly 0, an unedited program is also given its other entries",
            "int<lower=0> P_sparse;  // entries kept from each row, or 0 to use X itself",
            "vector[N * P_sparse] X_sparse;",
            "array[N * P_sparse] int sparse_columns;",
        )
        sparse = "to_matrix(X_sparse .* beta[sparse_columns], N, P_sparse) * ones_vector(P_sparse)"
        return [
            f"vector[N] {name};",
            f"if (P_sparse == 0) {name} = {self._print_predictor(0)};",
            f"else {name} = {self._print_predictor(0, sparse)};",
        ]

    def _print_predictor(self, k: int, product: str | None = None) -> str:
        """Return the code of predictor `k`. `product`, if given, replaces the code of `X * beta`."""
        suffix = self.suffixes[k]
        scope = Scope(
            self.functions, substitutions={LINK_SCALE: f"{product or f'X{suffix} * beta{suffix}'} + offsets{suffix}"}
        )
        return scope.print_expression(self.geometry.predictors[k].from_link_scale)

    def _print_log_determinant(self, eta: str) -> str:
        scope = Scope(self.functions, substitutions={self.geometry.eta: eta})
        return f"log_det_information({', '.join(['Z', *map(scope.print_expression, self.determinant_arguments)])})"

    def _declare_row_set(self, set_name: str, description: str) -> tuple[dict[sp.Expr, str], list[str]]:
        """Declare another set of rows. Return the names of its predictors, and the statements that compute them."""
        self.add_lines("data", f"int<lower=0> N_{set_name};  // {description}")
        names, lines = {}, []
        for k, suffix in self.suffixes.items():
            self.add_lines(
                "data",
                f"matrix[N_{set_name}, P{suffix}] X{suffix}_{set_name};",
                f"vector[N_{set_name}] offset{suffix}_{set_name};",
            )
            names[self.geometry.symbols[k]] = name = f"eta{suffix}_{set_name}"
            lines.append(
                f"vector[N_{set_name}] {name} = X{suffix}_{set_name} * beta{suffix} + offset{suffix}_{set_name};"
            )
        return names, lines

    def add_predictions(self, spec: Spec, prior: RegressionPrior) -> None:
        self.add_lines("generated quantities", "real log_weight = 0;  // what the sampler left out of the prior")
        weight_statements = [
            *self.determinant_correction,
            *([] if spec.each_row else self._add_aggregate_target(prior)),
        ]
        row_statements = self._add_row_predictions(prior) if spec.has_predictors else []
        if weight_statements:
            self.add_lines("data", "int<lower=0, upper=1> report_weights;  // 0 leaves log_weight to the caller")
            self.add_lines("generated quantities", "if (report_weights) {", *weight_statements, "}")
        self.add_lines("generated quantities", *row_statements)

    def _add_row_predictions(self, prior: RegressionPrior) -> list[str]:
        names, setup = self._declare_row_set("new", "rows to predict")
        target, log_weight = (
            self.geometry.target.guarded_value,
            prior.row_weight.log_weight if prior.row_weight else None,
        )
        substitutions = {symbol: f"{name}[i]" for symbol, name in names.items()} | {LOG_DETERMINANT: "log_det"}
        scope = self.builder.build_row_scope(
            [target, *filter(None, [log_weight])], weights.CONSTANT_DESCRIPTIONS, substitutions
        )
        if log_weight is not None and log_weight.has(LOG_DETERMINANT):
            setup.append(f"real log_det = {self._print_log_determinant(self._print_predictor(0))};")
        return ["if (N_new > 0) {", *setup, *self.builder.add_row_predictions(scope, target, log_weight), "}"]

    def _add_aggregate_target(self, prior: RegressionPrior) -> list[str]:
        """Return the statements that compute the aggregate target and its factor of the prior."""
        geometry, coefficient_target = self.geometry, self.geometry.coefficient_target
        self.add_lines("generated quantities", "real target_value = not_a_number();")
        scope, value = Scope(self.functions), geometry.aggregate_target.guarded_value
        if coefficient_target is not None and coefficient_target.columns:
            self.add_lines(
                "data",
                f"array[{len(coefficient_target.columns)}] int target_column;  // the coefficients in the target",
            )
            scope.substitutions |= {
                s: f"free[target_column[{k}]]"
                for k, s in enumerate(coefficient_target.symbols[: len(coefficient_target.columns)], 1)
            }
        elif coefficient_target is None and self.suffixes:
            names, lines = self._declare_row_set("points", "what the target is averaged over")
            self.add_lines("data", "vector[N_points] point_weight;")
            substitutions = names | {POINT_WEIGHT: "point_weight"}
            scope, value = (
                Scope(self.functions, substitutions=substitutions, vectors=substitutions),
                RowSum(value, POINT_WEIGHT),
            )
            scope.lines += lines
        (code,) = scope.print_expressions([value])
        lines = [*scope.lines, f"target_value = {code};"]
        if prior.aggregate_weight is not None and not prior.samples_aggregate_weight:
            lines.append(f"log_weight += {self._define_aggregate_weight(prior, 'target_value')};")
        elif prior.aggregate_weight is not None:
            lines.append(f"if (for_intervals) log_weight += {self._define_aggregate_weight(prior, 'target_value')};")
        return lines

    def _define_aggregate_weight(self, prior: RegressionPrior, value: str) -> str:
        assert prior.aggregate_weight is not None
        description, scope = (
            "The factor of the prior that matches the overall target",
            Scope(self.functions, substitutions={VALUE: value}),
        )
        return self.builder.define_and_call("target_log_weight", description, prior.aggregate_weight.log_weight, scope)
