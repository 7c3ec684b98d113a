import numpy as np
import pandas as pd
import pytest

from pmmstan.data.design import build_design
from pmmstan.data.rank import validate_rank
from pmmstan.errors import DataError
from pmmstan.formula.parser import parse_formula


def build_test_design(rhs, row_count=60):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["y", "x", "z", "u"]).assign(
        year=np.resize(np.arange(2000, 2021), row_count), g=np.resize(list("abc"), row_count), site="only", c=0.1
    )
    return build_design(parse_formula(f"y ~ {rhs}"), data, response="numeric")


@pytest.mark.parametrize("row_count", [60, 100_000])
@pytest.mark.parametrize(
    "rhs",
    [
        "I(x * 1e12) + I(z * 1e-12)",
        "I(x * 1e200) + I(z * 1e-200)",
        "I(x + 1e6) + I(z + 1e6)",
        "I(x + 1e6) * g",
        "I(x + 1e6) + I((x + 1e6)**2)",
        "year + I(year**2) + I(year**3) + I(year**4)",
        "0 + c + x",
    ],
)
def test_scale_and_shift_are_not_collinearity(rhs, row_count):
    assert np.isfinite(build_test_design(rhs, row_count).X).all()


@pytest.mark.parametrize("row_count", [60, 100_000])
@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ("u + x + z + I(x + z)", r"'I\(x \+ z\)' is collinear with 'x', 'z', so"),
        ("x + z + I(x * 1e-12)", "collinear with 'x', so"),
        ("u + I(x + 1e6) + x", r"'x' is collinear with 'Intercept', 'I\(x \+ 1000000.0\)', so"),
        ("year + I(year**2) + I((year - 2010)**2)", "collinear with 'Intercept', 'year', "),
        ("0 + g + I(g != 'a')", r"collinear with 'g\[b\]', 'g\[c\]', so"),
        ("x + c", "'c' is constant at 0.1.*'Intercept'\\."),
        ("x + I(0 * z)", r"'I\(0 \* z\)' is constant at 0"),
        ("x + site", "'site' is always 'only'"),
        ("x + scale(c)", r"scale\(c\)"),
        ("cr(x, df=4)", "constraints='center'"),
    ],
)
def test_dependent_columns_are_named(rhs, message, row_count):
    with pytest.raises(DataError, match=message):
        build_test_design(rhs, row_count)


def test_column_count_may_not_exceed_row_count():
    assert build_test_design("g", row_count=3).X.shape == (3, 3)
    with pytest.raises(DataError, match=r"4 columns \('Intercept', .*'x'\) but only 3 rows"):
        build_test_design("g + x", row_count=3)


@pytest.mark.parametrize("seed", range(30))
def test_injected_collinearity_is_detected_at_any_scale_and_shift(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.integers(30, 5000), rng.integers(3, 25)
    independent_columns = rng.normal(size=(row_count, column_count))
    columns = np.column_stack([independent_columns, independent_columns @ rng.normal(size=column_count)])
    columns = (columns + rng.choice([0, 1e6], column_count + 1)) * rng.choice([1e-12, 1, 1e12], column_count + 1)
    X, names = np.column_stack([np.ones(row_count), columns]), [f"x{j}" for j in range(column_count + 2)]
    validate_rank(X[:, :-1], names[:-1])
    with pytest.raises(DataError, match=f"'x{column_count + 1}' is collinear"):
        validate_rank(X, names)
