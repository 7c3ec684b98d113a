"""The Stan program of a model with named parameters."""

import sympy as sp

from pmmstan.codegen.builder import INPUTS_PLACEHOLDER, ProgramBuilder, describe_distribution
from pmmstan.codegen.printer import Scope, get_vector_symbols
from pmmstan.codegen.program import StanProgram
from pmmstan.codegen.table import add_prior_table
from pmmstan.derivation.averages import to_column
from pmmstan.derivation.parametric import ParametricGeometry
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.families.family import Family
from pmmstan.priors import weights
from pmmstan.priors.prior import Prior
from pmmstan.spec import Spec
from pmmstan.symbolic.nodes import is_elementary


def generate_parametric_program(
    spec: Spec,
    family: Family,
    geometry: ParametricGeometry,
    space: SymbolicSpace,
    prior: Prior,
    interval_log_prior: sp.Expr | None,
) -> StanProgram:
    result_description = "the predictive mean is the average of target_value over the draws."
    if geometry.row_target and not geometry.aggregate_targets:
        result_description = "row i's mean is the average of target_new[i], weighted by exp(log_weight_new[i])."
    builder = ProgramBuilder(spec, describe_distribution(family), prior.solution, result_description)
    functions, blocks = builder.functions, builder.blocks
    names = [functions.get_identifier(symbol) for symbol in space.symbols]
    for symbol in family.covariate_symbols:
        functions.get_identifier(to_column(symbol))
        functions.names.get_or_allocate(symbol, f"{symbol.name}_value")
    functions.get_identifier(to_column(family.response_symbols[0]))
    parameter_count = len(space)
    blocks.add_lines("data", INPUTS_PLACEHOLDER)
    jacobian = _add_parameters(builder, space)
    scope = Scope(functions)
    log_prior = "0"
    if prior.log_density != 0:
        log_prior = builder.define_and_call("log_prior", "The prior, up to a constant", prior.log_density, scope)
    if parameter_count == 1 and not is_elementary(prior.log_density):
        log_prior = add_prior_table(builder, space, prior.log_density, log_prior)
    if interval_log_prior is not None:
        blocks.add_lines(
            "data", "int<lower=0, upper=1> for_intervals;  // 1 swaps in the prior that calibrates intervals"
        )
        interval_call = builder.define_and_call(
            "interval_log_prior", "The prior behind the intervals", interval_log_prior, scope
        )
        log_prior = f"for_intervals ? {interval_call} : {log_prior}"
    blocks.add_lines("transformed parameters", f"real lprior = {log_prior};")
    blocks.add_lines("model", "// Prior", "target += lprior;", *jacobian)
    vectors = get_vector_symbols(geometry.log_likelihood)
    weighting = "with row i counted weight[i] times" if vectors else "from sufficient statistics"
    description = f"{describe_distribution(family)}, up to a constant, {weighting}"
    blocks.add_lines(
        "model", "", "// Likelihood", builder.define_likelihood(family, geometry.log_likelihood, vectors, description)
    )
    _add_predictions(builder, family, geometry, prior)
    return builder.build_program(names)


def _add_parameters(builder: ProgramBuilder, space: SymbolicSpace) -> list[str]:
    """Declare the map from z to the parameters, and return the statement that adds its log Jacobian, if nonzero."""
    add, parameter_count = builder.blocks.add_lines, len(space)
    affine_map = "free_centre + free_spread * z" if parameter_count == 1 else "centre + spread * z"
    stan_comment = "// Stan samples z, which is near a standard normal"
    if parameter_count == 1:
        add("data", f"real free_centre, free_spread;  {stan_comment}")
        add("parameters", "real z;")
        substitutions = {space.unconstrained_symbols[0]: "free" if space.is_bounded[0] else affine_map}
    else:
        add(
            "data",
            f"vector[{parameter_count}] centre;  {stan_comment}",
            f"matrix[{parameter_count}, {parameter_count}] spread;",
        )
        add("parameters", f"vector[{parameter_count}] z;")
        substitutions = {unconstrained: f"free[{k + 1}]" for k, unconstrained in enumerate(space.unconstrained_symbols)}
    if parameter_count > 1 or space.is_bounded[0]:
        stan_type = "real" if parameter_count == 1 else f"vector[{parameter_count}]"
        add("transformed parameters", f"{stan_type} free = {affine_map};  // on an unbounded scale")
    scope = Scope(builder.functions, substitutions=substitutions)
    for parameter in space.parameters:
        endpoints = (("lower", parameter.lower), ("upper", parameter.upper))
        bounds = ", ".join(
            f"{side}={scope.print_expression(endpoint)}" for side, endpoint in endpoints if endpoint.is_finite
        )
        name, value = (
            builder.functions.get_identifier(parameter.symbol),
            scope.print_expression(space.unconstrained_substitutions[parameter.symbol]),
        )
        add("transformed parameters", f"real{f'<{bounds}>' * bool(bounds)} {name} = {value};")
    return [f"target += {scope.print_expression(space.log_jacobian)};  // the Jacobian of that scale"] * (
        space.log_jacobian != 0
    )


def _add_predictions(builder: ProgramBuilder, family: Family, geometry: ParametricGeometry, prior: Prior) -> None:
    """Add the generated quantities for the aggregate target and the predicted rows."""
    functions, blocks = builder.functions, builder.blocks
    calls = [
        builder.define_and_call(
            functions.names.allocate_name("target_at"), "The target", target.guarded_value, Scope(functions)
        )
        for target in geometry.aggregate_targets
    ]
    if len(calls) == 1 and not is_elementary(geometry.aggregate_targets[0].value):
        blocks.add_lines("data", "int<lower=0, upper=1> report_target;  // 0 leaves target_value to the caller")
        blocks.add_lines("generated quantities", f"real target_value = report_target ? {calls[0]} : not_a_number();")
    elif len(calls) == 1:
        blocks.add_lines("generated quantities", f"real target_value = {calls[0]};")
    elif calls:
        blocks.add_lines("generated quantities", f"vector[{len(calls)}] target_value = [{', '.join(calls)}]';")
    if geometry.row_target is None:
        return
    blocks.add_lines("data", "int<lower=0> N_new;  // rows to predict")
    log_weight = geometry.covariate_log_density + (prior.row_weight.log_weight if prior.row_weight else 0)
    row_symbols = [*family.covariate_symbols, *(weights.CONSTANT_DESCRIPTIONS if prior.row_weight else ())]
    scope = builder.build_row_scope([geometry.row_target.guarded_value, log_weight], row_symbols, {})
    blocks.add_lines(
        "generated quantities",
        *builder.add_row_predictions(scope, geometry.row_target.guarded_value, log_weight or None),
    )
