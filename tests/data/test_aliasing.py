import itertools
import pickle

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.linalg import matrix_rank
from numpy.testing import assert_allclose, assert_array_equal

from pmmstan.data.design import build_design
from pmmstan.errors import DataError
from pmmstan.formula.parser import parse_formula

pytestmark = pytest.mark.filterwarnings("error")

CELLS = pd.DataFrame(itertools.product("pqr", "uvw"), columns=["a", "b"])


def build_test_design(rhs, data):
    return build_design(parse_formula(f"y ~ {rhs}"), data, response="numeric")


def generate_data(empty_cells, repeat_count=8):
    data = pd.concat([CELLS.drop(index=empty_cells)] * repeat_count, ignore_index=True)
    rng = np.random.default_rng(0)
    return data.assign(x=rng.uniform(1, 2, len(data)), z=rng.normal(size=len(data)), y=0.0)


@pytest.mark.parametrize("empty_cells", [[0], [4], [8], [1, 5], [0, 1, 5, 8]])
@pytest.mark.parametrize(
    "rhs",
    [
        "a*b",
        "a/b",
        "0 + a:b",
        "a*b*x + z",
        "x + a:b:x",
        "C(a, Sum)*C(b, Poly)",
        "a:b:poly(x, 2) + a*b",
        "a:b:bs(x, df=3)",
    ],
)
def test_column_space_is_preserved_and_rows_outside_it_are_inestimable(rhs, empty_cells):
    data, new_data = generate_data(empty_cells), CELLS.assign(x=1.5, z=0.3)
    full_matrix = formulaic.model_matrix(rhs, data)
    new_full_matrix, rank = full_matrix.model_spec.get_model_matrix(new_data), matrix_rank(full_matrix)
    design = pickle.loads(pickle.dumps(build_test_design(rhs, data)))
    assert design.X.shape[1] == len(design.column_terms) == matrix_rank(design.X) == rank
    assert sorted(design.columns + design.aliased_columns) == sorted(full_matrix.columns)
    assert_allclose(design.X, full_matrix[list(design.columns)], atol=1e-13)
    rows = design.build_rows(new_data)
    assert_allclose(rows.X, new_full_matrix[list(design.columns)], atol=1e-13)
    is_outside_row_space = [matrix_rank(np.vstack([full_matrix, row])) > rank for row in new_full_matrix.to_numpy()]
    assert rows.is_inestimable.tolist() == is_outside_row_space == [i in empty_cells for i in range(9)]
    assert not design.build_rows().is_inestimable.any()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_estimability_is_invariant_to_covariate_scale(scale):
    design = build_test_design("a*b*x", generate_data([0]).assign(x=lambda f: f["x"] * scale))
    assert_array_equal(design.build_rows(CELLS.assign(x=scale)).is_inestimable, np.arange(9) == 0)


def test_nested_factors_with_one_row_per_level():
    data = pd.DataFrame({"y": range(6), "a": list("ppqqrr"), "b": list("uvwxyz")})
    for rhs in ("a/b", "a + b"):
        design = build_test_design(rhs, data)
        assert design.X.shape == (6, 6)
        rows = design.build_rows({"a": ["p", "p", None], "b": ["v", "z", "z"]})
        assert (rows.is_inestimable.tolist(), rows.is_missing.tolist()) == ([False, True, False], [False, False, True])


def test_boolean_column_is_a_factor():
    design = build_test_design("a*flag", generate_data([0]).assign(flag=lambda f: f["b"] == "u"))
    assert design.build_rows({"a": ["p", "p", "q"], "flag": [True, False, True]}).is_inestimable.tolist() == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ("a*b + x + I(2*x)", r"'I\(2 \* x\)' is collinear with 'x', so"),
        ("a*b + size", "'size' is collinear with"),
        ("a*b + twin", r"'twin\[T.Q\]' is collinear with 'a\[T.q\]'"),
    ],
)
def test_collinearity_not_caused_by_empty_cells_is_rejected(rhs, message):
    data = generate_data([8]).assign(size=lambda f: f["a"].map(ord), twin=lambda f: f["a"].str.upper())
    with pytest.raises(DataError, match=message):
        build_test_design(rhs, data)
