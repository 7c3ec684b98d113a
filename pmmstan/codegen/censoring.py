"""Stan statements for censored and truncated rows."""

from collections.abc import Mapping

import sympy as sp

from pmmstan.codegen.builder import ProgramBuilder
from pmmstan.codegen.printer import Scope, get_arguments
from pmmstan.derivation.averages import ROW_WEIGHT, to_column
from pmmstan.derivation.censoring import TRUNCATION_LOSS, CensoringTerms
from pmmstan.derivation.rows import RowGeometry
from pmmstan.formula.censoring import CensoringSpec
from pmmstan.symbolic.nodes import RowSum

_INTERVAL_DESCRIPTIONS = {"above": "above low", "below": "at most high", "between": "above low and at most high"}


def declare_row_subset(builder: ProgramBuilder, subset: str, description: str = "") -> None:
    """Declare the data variables that hold the size and the row indices of `subset`."""
    builder.blocks.add_lines(
        "data",
        f"int<lower=0> N_{subset};" + f"  // {description}" * bool(description),
        f"array[N_{subset}] int {subset}_rows;",
    )


class CensoringWriter:
    """Writes the likelihood terms and prior factors of censored and truncated rows."""

    def __init__(
        self, builder: ProgramBuilder, geometry: RowGeometry, probabilities: CensoringTerms, form: CensoringSpec
    ) -> None:
        self.builder, self.probabilities, self.form = builder, probabilities, form
        self.columns = {s: to_column(s) for s in (geometry.y, geometry.v, probabilities.low, probabilities.high)}
        self.vectors = [*builder.functions.predictors, ROW_WEIGHT, *self.columns.values()]

    def build_likelihood_statements(self) -> list[str]:
        """Return the statements for censored rows and for truncation, including the prior's truncation factor."""
        statements, truncation_terms, narrow_interval_statements = [], [], []
        truncation_variables: dict[sp.Expr, str] = {
            self.columns[self.probabilities.low]: "window_low",
            self.columns[self.probabilities.high]: "window_high",
        }
        truncation_variables[ROW_WEIGHT] = "window_weight"
        for kind in self.form.censoring_kinds:
            declare_row_subset(self.builder, kind, f"rows known only to be {_INTERVAL_DESCRIPTIONS[kind]}")
            statements.append(f"target += {self._define_log_probability(kind, kind, {})};")
        for kind in self.form.truncation_kinds:
            condition = _INTERVAL_DESCRIPTIONS[kind].replace("low", "window_low").replace("high", "window_high")
            declare_row_subset(self.builder, f"window_{kind}", f"rows that could be seen only if {condition}")
            truncation_terms.append(self._define_log_probability(kind, f"window_{kind}", truncation_variables))
        if not truncation_terms:
            return statements
        self.builder.blocks.add_lines(
            "data",
            "vector[N] window_low, window_high;",
            "vector[N] window_weight;  // weight, or the total for all the rows that one listed row stands for",
        )
        if self.probabilities.two_sided_prior is not None:
            description = "The information that is lost as a law grows wider than a window with two ends"
            call = self._define_subset_sum(
                "log_narrow_windows",
                description,
                self.probabilities.two_sided_prior,
                "window_between",
                truncation_variables,
            )
            narrow_interval_statements = [f"target += {call} / sum(weight);"]
        prior = Scope(self.builder.functions, substitutions={TRUNCATION_LOSS: "hidden"}).print_expression(
            self.probabilities.truncation_prior
        )
        return [
            *statements,
            f"real log_window = {' + '.join(truncation_terms)};",
            "target += -log_window;",
            "",
            "// The prior's factor for the information that truncation takes away",
            "real hidden = fmax(-log_window / sum(weight), 0);",
            f"target += {prior};",
            *narrow_interval_statements,
        ]

    def build_half_event_statements(self) -> list[str]:
        """Return the statement that adds half an event to each factor level whose rows are all censored on one side."""
        if self.probabilities.pseudo_event_prior is None:
            return []
        declare_row_subset(self.builder, "loose", "rows of a level that is censored throughout, on one side")
        self.builder.blocks.add_lines("data", "vector[N] half_event_share;  // sums to 1 over each such level")
        description = "Half an event: Jeffreys' prior for the chance of passing the bound y"
        call = self._define_subset_sum(
            "log_half_events",
            description,
            self.probabilities.pseudo_event_prior,
            "loose",
            {ROW_WEIGHT: "half_event_share"},
        )
        return [f"target += {call};"]

    def _define_log_probability(self, kind: str, subset: str, variable_names: Mapping[sp.Expr, str]) -> str:
        description = f"The log chance that y is {_INTERVAL_DESCRIPTIONS[kind]}, with row i counted weight[i] times"
        return self._define_subset_sum(
            f"log_chance_{kind}", description, self.probabilities.log_probabilities[kind], subset, variable_names
        )

    def _define_subset_sum(
        self, name: str, description: str, expr: sp.Expr, subset: str, variable_names: Mapping[sp.Expr, str]
    ) -> str:
        """Define a Stan function that sums `expr` over rows, and return its call on the rows of `subset`."""
        functions, row_sum = self.builder.functions, RowSum(expr.xreplace(self.columns), ROW_WEIGHT)
        name, arguments, model_scope = (
            functions.names.get_or_allocate(name, name),
            get_arguments(row_sum),
            Scope(functions),
        )
        functions.define_from_expression(name, description, row_sum, self.vectors)
        model_scope.substitutions |= {
            s: f"{variable_names.get(s) or model_scope.print_expression(s)}[{subset}_rows]"
            for s in arguments
            if s in self.vectors
        }
        return model_scope.print_call(name, row_sum)
