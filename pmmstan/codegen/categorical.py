"""The Stan program of an ordinal or categorical model. The number of response levels is passed as data."""

import sympy as sp

from pmmstan.codegen.builder import INPUTS_PLACEHOLDER, ProgramBuilder
from pmmstan.codegen.printer import Scope
from pmmstan.codegen.program import StanProgram
from pmmstan.codegen.regression import ROW_MEAN_DESCRIPTION, add_standardized_parameters
from pmmstan.derivation.averages import ROW_WEIGHT
from pmmstan.derivation.symbolic_target import VALUE
from pmmstan.priors import weights
from pmmstan.priors.regression import RegressionPrior
from pmmstan.spec import Spec

_ORDINAL_LPMF_TEMPLATE = """\
// y ~ {statement}(eta, cuts), with row i counted weight[i] times
real weighted_ordered_lpmf(data array[] int y, vector eta, vector cuts, data vector weight) {{
int J = rows(cuts) + 1;
vector[J + 1] edges = append_row(append_row(cuts[1] - 1000, cuts), cuts[J - 1] + 1000);
// An upper level is measured from above, where its tail keeps its precision
array[size(y)] int outer, inner;
vector[size(y)] side;
for (i in 1:size(y)) {{
side[i] = 2 * y[i] > J + 1 ? -1 : 1;
inner[i] = 2 * y[i] > J + 1 ? y[i] : y[i] + 1;
outer[i] = 2 * y[i] > J + 1 ? y[i] + 1 : y[i];
}}
vector[size(y)] within = {within};
vector[size(y)] beyond = {beyond};
return dot_product(weight, within + log(-expm1(beyond - within)));
}}"""
_CATEGORICAL_LPMF = """\
// y[i] ~ categorical_logit(append_row(0, eta[i]')), with row i counted weight[i] times
real weighted_categorical_lpmf(data array[] int y, matrix eta, data vector weight) {
matrix[rows(eta), cols(eta)] counts;
for (i in 1:rows(eta)) {
for (j in 1:cols(eta)) {
counts[i, j] = (y[i] == j + 1) * weight[i];
}
}
return sum(counts .* eta) - dot_product(weight, log1p(exp(eta) * rep_vector(1, cols(eta))));
}"""
_LINKS = {
    "logit": ("ordered_logistic", "-softplus(-{})", "inv_logit"),
    "probit": ("ordered_probit", "log_Phi({})", "Phi"),
}


def generate_categorical_program(spec: Spec, prior: RegressionPrior) -> StanProgram:
    is_ordinal, (distribution_name, log_cdf, cdf) = spec.regression.level_kind == "ordered", _LINKS[str(spec.link)]
    model_description = (
        f"y ~ {distribution_name}(X * beta + offsets, cuts)"
        if is_ordinal
        else "y ~ categorical_logit(X * beta), against level 1"
    )
    builder = ProgramBuilder(
        spec,
        model_description,
        prior.solution,
        f"{ROW_MEAN_DESCRIPTION} Then a row's chances are divided by their sum.",
    )
    functions, add = builder.functions, builder.blocks.add_lines
    Scope(functions).print_expression(ROW_WEIGHT)
    add("data", "int<lower=1> N;", "int<lower=0> P;", "int<lower=2> J;  // levels", "matrix[N, P] X;")
    add("data", "array[N] int<lower=1, upper=J> y;", *["vector[N] offsets;"] * is_ordinal, INPUTS_PLACEHOLDER)
    add_standardized_parameters(builder)
    add("data", "array[J - 1] vector[3] anchors;  // for each predictor")
    add("data", "int<lower=0> N_new;  // pairs of a row and a level to predict", "matrix[N_new, P] X_new;")
    add("data", "array[N_new] int<lower=1, upper=J> level_new;", *["vector[N_new] offset_new;"] * is_ordinal)
    if is_ordinal:
        inner_log_cdf, outer_log_cdf = (
            log_cdf.format(f"side .* (edges[{threshold}] - eta)") for threshold in ("inner", "outer")
        )
        functions.definitions["weighted_ordered_lpmf"] = _ORDINAL_LPMF_TEMPLATE.format(
            statement=distribution_name, within=inner_log_cdf, beyond=outer_log_cdf
        )
        add("transformed parameters", "vector[P] beta = head(free, P);")
        add(
            "transformed parameters",
            "vector[J - 1] cuts = cumulative_sum(append_row(free[P + 1], exp(tail(free, J - 2))));",
        )
        add("model", "vector[N] eta = X * beta + offsets;", "", "// Prior")
        add("model", "target += sum(tail(free, J - 2));  // flat in the cuts, and not in their log gaps")
        predictor, likelihood = "cuts[j] - eta", "y ~ weighted_ordered(eta, cuts, weight);"
        probability_statement = (
            f"vector[J + 1] below = append_row(append_row(0, {cdf}(cuts - X_new[i] * beta - offset_new[i])), 1);"
        )
        value = "below[level_new[i] + 1] - below[level_new[i]]"
    else:
        functions.definitions["weighted_categorical_lpmf"] = _CATEGORICAL_LPMF
        add("transformed parameters", "matrix[P, J - 1] beta = to_matrix(free, P, J - 1);")
        add("model", "matrix[N, J - 1] eta = X * beta;", "", "// Prior", "// Flat in beta")
        predictor, likelihood = "eta[:, j]", "y ~ weighted_categorical(eta, weight);"
        probability_statement, value = (
            "vector[J] chances = softmax(append_row(0, (X_new[i] * beta)'));",
            "chances[level_new[i]]",
        )
    add("model", "for (j in 1:(J - 1)) {", f"target += log_anchor({predictor}, weight, anchors[j]);", "}")
    add("model", "", "// Likelihood", likelihood)
    add("generated quantities", "real log_weight = 0;  // what the sampler left out of the prior")
    log_weight: sp.Expr | None = prior.row_weight.log_weight if prior.row_weight else None
    scope = builder.build_row_scope(
        [VALUE, *filter(None, [log_weight])], weights.CONSTANT_DESCRIPTIONS, {VALUE: "chance"}
    )
    add(
        "generated quantities",
        *builder.add_row_predictions(scope, VALUE, log_weight, [probability_statement, f"real chance = {value};"]),
    )
    return builder.build_program(["beta", "cuts"] if is_ordinal else ["free"], ["N"])
