"""The parts common to all generated programs: the header, the data declarations and the row predictions."""

from collections.abc import Iterable, Mapping

import sympy as sp

from pmmstan.codegen.node_code import create_function_registry, define_integrals
from pmmstan.codegen.printer import Scope, get_arguments
from pmmstan.codegen.program import ProgramBlocks, StanProgram, format_comment
from pmmstan.derivation.averages import NODE, POINT_WEIGHT, ROW_WEIGHT, to_column
from pmmstan.derivation.conditional import RESPONSE_ORIGIN, RESPONSE_SCALE
from pmmstan.families.family import Family
from pmmstan.priors import weights
from pmmstan.priors.prior import INTEGRATION_ORIGIN, TARGET_AT_MLE
from pmmstan.priors.regression import COEFFICIENT_COUNT
from pmmstan.spec import PRIOR_PROPERTIES, Spec
from pmmstan.symbolic.nodes import Column, Statistic
from pmmstan.version import __version__

_INPUT_DESCRIPTIONS = weights.CONSTANT_DESCRIPTIONS | {
    ROW_WEIGHT: "how many observations each row stands for",
    COEFFICIENT_COUNT: "the number of coefficients",
    Column("v", positive=True): "variance weights: each y averages this many observations",
    POINT_WEIGHT: "weights of the points that the target is averaged over",
    NODE: "a fixed rule for the mean over a standard exponential u, which the information needs",
    TARGET_AT_MLE: "the target at the MLE",
    INTEGRATION_ORIGIN: "where the outer integral starts; it sets only the prior's constant",
    RESPONSE_ORIGIN: "where sums and integrals over y start looking for its mass",
    RESPONSE_SCALE: "how wide they expect that mass to be",
}
_LEADING_FUNCTIONS = ("log_prior", "row_log_weight", "target_log_weight")
_LENGTH_VARIABLES = {"point": "N_points", "distinct": "N_distinct", "node": "N_nodes"}


def get_length_variable(column: Column) -> str:
    """Return the name of the Stan variable that holds the length of `column`."""
    return _LENGTH_VARIABLES.get(column.name.partition("_")[0], "N")


def describe_distribution(family: Family) -> str:
    """Return the family's distribution in Stan's notation, or its log density if Stan has no such distribution."""
    if family.metadata.is_quasi_likelihood:
        return f"y has the quasi-likelihood {family.log_density}, and weight is divided by Pearson's dispersion"
    if family.metadata.stan_distribution is None:
        return f"y has the log density {family.log_density}"
    scope = Scope(create_function_registry(), "statement")
    arguments = (
        scope.print_expression(family.parse_expression(text)) for text in family.metadata.stan_distribution.arguments
    )
    base_statement = f"y ~ {family.metadata.stan_distribution.name}({', '.join(arguments)})"
    zero_probability = family.metadata.scipy_distribution and family.metadata.scipy_distribution.zero_probability
    return (
        f"y is 0 with the chance {scope.print_expression(family.parse_expression(zero_probability))}, and "
        f"otherwise {base_statement}"
        if zero_probability
        else base_statement
    )


class ProgramBuilder:
    """Collects the functions and blocks of one program, and renders them as a `StanProgram`."""

    def __init__(self, spec: Spec, model_description: str, solution: str, result_description: str) -> None:
        self.functions = create_function_registry()
        self.row_inputs: dict[str, sp.Expr] = {}
        target_qualifier = ", averaged over the covariates" * spec.is_averaged + " of each row" * spec.each_row
        self.blocks = ProgramBlocks(
            [
                f"Prior: {spec.prior}; {PRIOR_PROPERTIES[spec.prior]}.",
                f"Model: {model_description}.",
                f"Target: {spec.target}{target_qualifier}.",
                f"Solution: {solution}.",
                f"Result: {result_description}",
                f"Written by pmmstan {__version__}. Edit it, then call model.fit(data, stan_file=path), or give it to "
                "CmdStan with model.stan_data(data, newdata).",
            ]
        )

    def define_and_call(self, name: str, description: str, expr: sp.Expr, scope: Scope) -> str:
        """Define a Stan function that returns `expr`, and return the code that calls it from `scope`."""
        self.functions.define_from_expression(name, description, expr)
        return scope.print_call(name, expr)

    def define_likelihood(
        self,
        family: Family,
        log_likelihood: sp.Expr,
        vectors: Iterable[sp.Expr],
        description: str,
        subset: str | None = None,
    ) -> str:
        """Define the likelihood function and return the statement that calls it, on the rows of `subset` if given."""
        functions = self.functions
        scope, model_scope = Scope(functions, "likelihood", vectors=vectors), Scope(functions)
        (code,) = scope.print_expressions([log_likelihood])
        body, y, arguments = (
            [*scope.lines, f"return {code};"],
            to_column(family.response_symbols[0]),
            get_arguments(log_likelihood),
        )
        if subset is not None:
            model_scope.substitutions |= {
                s: f"{model_scope.print_expression(s)}[{subset}_rows]" for s in arguments if s in scope.vectors
            }
        if y in arguments:
            other_arguments = [symbol for symbol in arguments if symbol != y]
            name = functions.names.allocate_name(f"weighted_{subset or family.name}")
            functions.define_function(
                "real",
                f"{name}_lpdf",
                description,
                functions.declare_arguments([y, *other_arguments], scope.vectors),
                body,
            )
            response = model_scope.print_expression(y)
            return f"{response} ~ {name}({', '.join(model_scope.print_arguments(other_arguments))});"
        name = functions.names.allocate_name(f"{subset or family.name}_log_likelihood")
        functions.define_function(
            "real", name, description, functions.declare_arguments(arguments, scope.vectors), body
        )
        return f"target += {model_scope.print_call(name, log_likelihood)};"

    def build_row_scope(
        self, exprs: Iterable[sp.Expr], row_symbols: Iterable[sp.Expr], substitutions: Mapping[sp.Expr, str]
    ) -> Scope:
        """Return a scope for the loop over predicted rows, in which `row_symbols` are read from data vectors."""
        scope, row_symbols = Scope(self.functions, substitutions=substitutions), set(row_symbols)
        for symbol in get_arguments(*exprs):
            if symbol in row_symbols:
                name = self.functions.names.allocate_name(f"{symbol.name}_new")
                self.row_inputs[name] = symbol
                scope.substitutions[symbol] = f"{name}[i]"
        return scope

    def add_row_predictions(
        self, scope: Scope, target: sp.Expr, log_weight: sp.Expr | None, setup: Iterable[str] = ()
    ) -> list[str]:
        """Declare the generated quantities of the predicted rows, and return the loop that computes them."""
        self.blocks.add_lines(
            "generated quantities",
            "vector[N_new] target_new;",
            "vector[N_new] log_weight_new = zeros_vector(N_new);",
        )
        lines = []
        if log_weight is not None:
            description = (
                "The factor of the prior that belongs to one row. The cap keeps it, and the row's mean, finite."
            )
            lines.append(
                f"log_weight_new[i] = {self.define_and_call('row_log_weight', description, log_weight, scope)};"
            )
        lines.append(f"target_new[i] = {self.define_and_call('row_target', 'The target for one row', target, scope)};")
        return ["for (i in 1:N_new) {", *setup, *lines, "}"]

    def build_program(self, parameters: Iterable[str], declared_lengths: Iterable[str] = ()) -> StanProgram:
        """Render the program. `declared_lengths` are the length variables that the caller has already declared."""
        define_integrals(self.functions)
        inputs, data_lines = dict(sorted(self.functions.inputs.items())), self.blocks.statements["data"]
        lengths = dict.fromkeys(get_length_variable(symbol) for symbol in inputs.values() if isinstance(symbol, Column))
        input_lines = [f"int<lower=0> {length};" for length in lengths if length not in declared_lengths]
        distribution_names = [self.functions.get_identifier(symbol) for symbol in self.functions.distribution_constants]
        for name, symbol in inputs.items():
            stan_type = f"vector[{get_length_variable(symbol)}]" if isinstance(symbol, Column) else "real"
            input_lines += [_format_declaration(stan_type, name, symbol)] * (name not in distribution_names)
        input_lines += [f"real {', '.join(distribution_names)};  // the covariate's law"] * bool(distribution_names)
        row_lines = [_format_declaration("vector[N_new]", name, symbol) for name, symbol in self.row_inputs.items()]
        index = data_lines.index(INPUTS_PLACEHOLDER)
        data_lines[index : index + 1] = input_lines
        data_lines.extend(row_lines)
        if distribution_names:
            self.blocks.statements["transformed data"].insert(
                0, f"array[{len(distribution_names)}] real x_law = {{{', '.join(distribution_names)}}};"
            )
        statements = self.blocks.statements
        # The prior's functions come first, then the others in order of first use.
        block_order = ("transformed parameters", "model", "generated quantities", "transformed data")
        calling_code = "\n".join([*_LEADING_FUNCTIONS, *(line for block in block_order for line in statements[block])])
        self.blocks.add_lines(
            "functions", *(f"{definition}\n" for definition in self.functions.sort_definitions(calling_code))
        )
        return StanProgram(self.blocks.render(), inputs, self.row_inputs, tuple(parameters))


INPUTS_PLACEHOLDER = "<inputs>"  # the line of the data block that `build_program` replaces with the input declarations


def _format_declaration(stan_type: str, name: str, symbol: sp.Expr) -> str:
    description = symbol.comment if isinstance(symbol, Statistic) else _INPUT_DESCRIPTIONS.get(symbol)
    return f"{stan_type} {name};" + (f"  {format_comment(description)}" if description else "")
