import pickle
from decimal import Decimal

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pmmstan.data.design import build_design
from pmmstan.errors import DataError, ModelError, PmmWarning
from pmmstan.formula import limits
from pmmstan.formula.parser import parse_formula

pytestmark = pytest.mark.filterwarnings("error")

RIGHT_SIDES = [
    "1",
    "x",
    "0 + x",
    "0 + g",
    "x*g",
    "g*C(k)",
    "g/x",
    "(x + z + g)**2",
    "C(g, Treatment('b')) + C(k, Sum) + flag",
    "C(g, contr.poly) + C(k, levels=[2, 0, 1])",
    "scale(x) + poly(z, 3)",
    "bs(scale(log(x)), df=5) + scale(bs(z, df=4))",
    "cr(x, df=3, constraints='center') + poly(z, 2, raw=True):g",
    "I(x**2) + {x*z} + np.log(z) + I(x > 2) + C(z > 2)",
]


def build_test_design(text, data, response="numeric", **weights):
    return build_design(parse_formula(text), data, response=response, **weights)


def generate_data(seed=0, row_count=90):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=row_count),
            "x": rng.uniform(1, 3, row_count),
            "z": rng.uniform(1, 3, row_count),
            "g": np.resize(list("cab"), row_count),
            "k": np.resize(np.repeat([0, 1, 2], 3), row_count),
            "flag": rng.random(row_count) < 0.5,
        }
    )


def assert_designs_equal(a, b):
    assert (a.columns, a.column_terms, a.event) == (b.columns, b.column_terms, b.event)
    for name in ("X", "y", "offset", "trials", "freq_weights", "var_weights"):
        assert_array_equal(getattr(a, name), getattr(b, name))


@pytest.mark.parametrize("rhs", RIGHT_SIDES)
def test_design_matrix_matches_formulaic(rhs):
    expected = formulaic.model_matrix(rhs, generate_data())
    design = build_test_design(f"y ~ {rhs}", generate_data())
    assert design.columns == tuple(expected.columns)
    assert_allclose(design.X, expected.to_numpy(dtype=float), atol=1e-14)


@pytest.mark.parametrize("rhs", RIGHT_SIDES)
def test_training_rows_passed_as_new_rows_match_design_matrix(rhs):
    data, rng = generate_data(), np.random.default_rng(1)
    design = build_test_design(f"y ~ {rhs}", data)
    for row_count in (0, 1, 2, 20):
        indices = rng.integers(len(data), size=row_count)
        rows = design.build_rows(data.iloc[indices].drop(columns="y"))
        assert_array_equal(rows.index, indices)
        assert_allclose(rows.X, design.X[indices], atol=1e-14)
    assert design.build_rows(None).X is design.X


@pytest.mark.parametrize("rhs", [*RIGHT_SIDES, ". - k", "x + offset(log(z))"])
def test_rebuilding_and_pickling_preserve_design(rhs):
    data = generate_data().assign(w=np.resize([1, 0, 2, 3], 90), v=2.0)
    data.index = np.resize(["p", "q"], 90)
    data.iloc[2, 0] = np.nan
    with pytest.warns(PmmWarning):
        design = build_test_design(f"y ~ {rhs}", data, freq_weights="w", var_weights="v")
    rebuilt = build_test_design(f"y ~ {rhs}", design.frame, freq_weights="w", var_weights="v")
    for other in (rebuilt, pickle.loads(pickle.dumps(design))):
        assert_designs_equal(design, other)
        pd.testing.assert_frame_equal(design.frame, other.frame)
        assert_array_equal(design.build_rows(design.frame[:5]).X, other.build_rows(design.frame[:5]).X)


def test_frame_is_a_copy_of_used_columns():
    data = generate_data()
    design = build_test_design("y ~ g + x + x:g", data)
    pd.testing.assert_frame_equal(data, generate_data())
    data.loc[0, ["x", "y"]] = 99.0
    pd.testing.assert_frame_equal(design.frame, generate_data()[["y", "x", "g"]])
    assert_array_equal(design.y, generate_data()["y"])
    assert design.column_terms == ("Intercept", "g", "g", "x", "x:g", "x:g")


def test_dot_excludes_response_and_weights():
    data = generate_data()[["x", "y", "z"]].assign(**{"w": 2, "a b": generate_data()["k"], "c d": 0})
    assert build_test_design("exp(y) ~ . - `c d`", data, freq_weights="w").columns == ("Intercept", "x", "z", "a b")


def test_other_tables_and_dtypes_give_the_same_design():
    data, text = generate_data(), "y ~ scale(x)*g + C(k) + k:z + flag"
    columns = data.to_dict("list")
    for other in (
        columns,
        pl.DataFrame(columns),
        pl.DataFrame(columns).with_columns(pl.col("g").cast(pl.Categorical)),
        data.astype({"x": "Float64", "g": "string", "k": "Int64", "flag": "boolean"}),
        data.astype(object),
        data.assign(x=data["x"].map(Decimal), g=pd.Categorical(data["g"], categories=list("0abcd"))),
    ):
        assert_designs_equal(build_test_design(text, other), build_test_design(text, data))


@pytest.mark.parametrize(
    "name",
    ["dose (mg)", "âge", "target", "it's", 'a"b', "*/", "a\nb", "a:b~c", "a\\", "1", ".", "lambda", "µg"],
)
def test_special_column_names_in_backticks(name):
    data = generate_data().rename(columns={"x": name, "y": f"{name} 2"})
    design = build_test_design(f"`{name} 2` ~ `{name}` + log(`{name}`) + center(`{name}` * `{name} 2`)", data)
    assert (design.columns[1], design.response_name) == (name, f"{name} 2")
    assert_array_equal(design.X, build_test_design("y ~ x + log(x) + center(x * y)", generate_data()).X)


@pytest.mark.parametrize("name", ["Solar.R", "yield", "class", "µg", "scale", "C", "log", "np", "Sum"])
def test_special_column_names_without_backticks(name):
    design = build_test_design(f"y ~ {name} + scale(log({name}))", generate_data().rename(columns={"x": name}))
    assert_array_equal(design.X, build_test_design("y ~ x + scale(log(x))", generate_data()).X)


@pytest.mark.parametrize("rhs", ["scale(x)", "poly(x, 2)", "bs(x, df=4) + g"])
def test_missing_values_are_dropped_before_transforms(rhs):
    data = generate_data().assign(unused=np.nan)
    data.loc[3, "x"] = data.loc[7, "y"] = np.nan
    data.loc[7, ["x", "g"]] = [50.0, "rare"]
    with pytest.warns(PmmWarning, match="Dropped 2 of 90 rows.*'y', 'x': rows 3, 7") as caught:
        design = build_test_design(f"y ~ {rhs}", data)
    assert [warning.filename for warning in caught] == [__file__]
    assert_designs_equal(design, build_test_design(f"y ~ {rhs}", generate_data().drop(index=[3, 7])))


def test_new_rows_with_missing_values_are_retained():
    design = build_test_design("y ~ scale(x) + g + offset(log(z))", generate_data())
    new_data = generate_data()[:4].set_axis(list("aabb"))
    new_data.iloc[1, 1] = new_data.iloc[2, 3] = np.nan
    rows = design.build_rows(new_data)
    assert (list(rows.index), list(rows.is_missing)) == (list("aabb"), [False, True, True, False])
    assert_array_equal(rows.X, design.X[:4] * ~rows.is_missing[:, None])
    assert_array_equal(rows.offset, np.log(generate_data()["z"][:4]) * ~rows.is_missing)
    all_missing = design.build_rows({"x": [None], "g": [np.nan], "z": [None]})
    assert (all_missing.is_missing.tolist(), all_missing.X.tolist()) == ([True], [[0, 0, 0, 0]])


def test_new_rows_may_differ_in_dtype():
    design = build_test_design("y ~ x + g + C(k) + flag", generate_data())
    new_data = {"x": [2], "g": pd.Categorical(["c"], categories=["z", "c", "a"]), "k": [1.0], "flag": [1]}
    assert design.build_rows(new_data).X.tolist() == [[1, 2, 0, 1, 1, 0, 1]]


def test_ordered_categories_keep_their_order_for_new_text():
    size = pd.Categorical(["small", "mid", "large"] * 2, categories=["small", "mid", "large"], ordered=True)
    data = {"y": range(6), "size": size}
    assert build_test_design("y ~ size", data).columns == ("Intercept", "size[T.mid]", "size[T.large]")
    assert build_test_design("y ~ I(size > 'mid')", data).build_rows({"size": ["large", "small"]}).X[:, 1].tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("rhs", "new_data", "message"),
    [
        ("g", {"g": ["a", "d"]}, "'g' has the level 'd' in row 1.*'a', 'b', 'c'"),
        ("g", {"g": [1]}, "'g' has the level 1"),
        ("C(k, Sum)", {"k": [7]}, "'k'.*has the level 7"),
        ("x", {"x": ["1,5"]}, "'x' holds text, such as '1,5'"),
        ("x", {"x": [np.inf]}, "'x' is infinite in row 0"),
        ("x", {"X": [1]}, "no column 'x'.*'X'"),
        ("log(x)", {"x": [np.nan, 0]}, r"'log\(x\)' is undefined or infinite in row 1"),
        ("bs(x, df=4)", {"x": [2, 9]}, "defined from 1.0.* to 2.9.*outside those bounds in row 1"),
    ],
)
def test_invalid_new_rows_are_rejected(rhs, new_data, message):
    design = build_test_design(f"y ~ {rhs}", generate_data())
    with pytest.raises(DataError, match=message):
        design.build_rows(new_data)


def test_a_category_with_no_training_rows_is_an_unseen_level():
    design = build_test_design("y ~ g", generate_data().astype({"g": pd.CategoricalDtype(list("abcd"))}))
    with pytest.raises(DataError, match="'g' has the level 'd'"):
        design.build_rows({"g": ["d"]})


def test_row_dependent_expression_is_rejected_for_new_rows():
    design = build_test_design("y ~ I(x - x.mean())", generate_data())
    assert_allclose(design.X[:, 1], generate_data()["x"] - generate_data()["x"].mean())
    with pytest.raises(ModelError, match=r"depends on the other rows.*center\(x\)"):
        design.build_rows({"x": [1.0]})


def test_unlisted_elementwise_code_is_evaluated_on_new_rows():
    data = generate_data().assign(day=pd.date_range("2020-01-01", periods=90))
    design = build_test_design("y ~ I(day.dt.month) + x.map(lambda v: v**2) + C(k.astype(str))", data)
    new_data = {"day": pd.to_datetime(["2021-07-04"]), "x": [3], "k": [2]}
    assert design.build_rows(new_data).X.tolist() == [[1, 7, 9, 0, 1]]


def test_offsets_are_summed_and_evaluated_on_new_rows():
    design = build_test_design("y ~ offset(log(z)) + offset(k)", generate_data())
    assert design.columns == ("Intercept",)
    assert_allclose(design.offset, np.log(generate_data()["z"]) + generate_data()["k"])
    assert_allclose(design.build_rows({"z": [np.e], "k": [2]}).offset, [3])


def test_arithmetic_uses_floating_point():
    data = {"y": range(4), "x": np.array([100, 120, 90, 3], dtype="int8"), "a": [True, True, False, False]}
    design = build_test_design("y ~ 0 + I(x**2) + I(a + (x > 95)) + exp10(a * 2)", data)
    assert design.X.T.tolist() == [[10_000, 14_400, 8100, 9], [2, 2, 0, 0], [100, 100, 1, 1]]
    assert build_test_design("y ~ 0 + I(x * x)", {"y": [1], "x": [4_000_000_000]}).X == 1.6e19


@pytest.mark.parametrize("rhs", ["x", "log(x)", "poly(x, 2)", "I(x > 1)"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,5", "3"], "'x' holds text, such as '1,5'"),
        (["1.5", "n.d.", "3"], "'x' holds text, such as 'n.d.'"),
        ([1.5, "<0.5", 3], "'x' holds '<0.5'.*Only a response can be censored"),
    ],
)
def test_numeric_column_stored_as_text_is_rejected(rhs, values, message):
    with pytest.raises(DataError, match=message):
        build_test_design(f"y ~ {rhs}", {"y": range(6), "x": values * 2})


def test_number_like_labels_are_accepted_as_levels():
    data = {"y": range(6), "code": ["01", "02"] * 3, "age": ["<20", "20-40", ">40"] * 2}
    assert build_test_design("y ~ C(code) + age", data).columns[1:] == ("C(code)[T.02]", "age[T.<20]", "age[T.>40]")


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("y ~ log(k)", DataError, r"'log\(k\)' is undefined or infinite in rows 0, 1, 2, 9, 10 and 25 more"),
        ("y ~ scale(log(k))", DataError, "rows 0, 1, 2, 9, 10 and 25 more"),
        ("y ~ offset(log(k))", DataError, r"'log\(k\)' is undefined"),
        ("log(k) ~ x", DataError, r"'log\(k\)' is undefined"),
        ("y ~ I(x * 1e200):I(z * 1e200)", DataError, "undefined or infinite"),
        ("y ~ I([[1, 2]])", DataError, "one value for each of the 90 rows"),
        ("y ~ log(g)", DataError, "'g' holds labels"),
        ("y ~ C(g, Treatment('q'))", DataError, "'q'"),
        ("y ~ C(g, levels=['a', 'b'])", DataError, "has the level 'c'"),
        ("y ~ scale(X)", DataError, "no column 'X'.*'y', 'x', 'z'"),
        ("y ~ I(x * np.pi) + RIGHT_SIDES", DataError, "no column 'RIGHT_SIDES'"),
        ("y ~ sample(x)", ModelError, "uses 'sample'.*bs, "),
        ("g ~ x", DataError, "'g' holds text"),
        ("poly(x, 2) ~ z", ModelError, "several columns"),
        ("k + flag ~ x", ModelError, "only the binomial"),
    ],
)
def test_invalid_terms_are_rejected(text, error, message):
    with pytest.raises(error, match=message):
        build_test_design(text, generate_data())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": [], "x": []}, "no rows"),
        ({"y": [1, 2], "x": [np.nan, None]}, "No rows are left.*'x' is missing"),
        ({"y": [1, np.inf], "x": [1, 2]}, "'y' is infinite in row 1"),
        ({"y": [1, 2], "x": pd.date_range("2020", periods=2)}, "'x'.*days since a start"),
    ],
)
def test_invalid_data_is_rejected(data, message):
    with pytest.raises(DataError, match=message):
        build_test_design("y ~ x", data)


@pytest.mark.parametrize("seed", range(3))
def test_frequency_weights_equal_repeated_rows(seed):
    data = generate_data(seed).assign(w=np.random.default_rng(seed).integers(0, 4, 90))
    data.loc[data.index[data["w"] == 0][:3], ["x", "z", "g"]] = [np.inf, np.nan, "rare"]
    text = "y ~ bs(x, df=6) + scale(z) + g"
    weighted, repeated = (
        build_test_design(text, data, freq_weights="w"),
        build_test_design(text, data.loc[data.index.repeat(data["w"])]),
    )
    assert weighted.columns == repeated.columns
    assert_allclose(np.repeat(weighted.X, weighted.freq_weights.astype(int), axis=0), repeated.X, atol=1e-14)


def test_variance_weights_do_not_affect_design_matrix():
    data = generate_data().assign(claims=np.resize([1, 5], 90))
    design = build_test_design("y ~ scale(x)", data, var_weights="claims")
    assert_array_equal(design.X, build_test_design("y ~ scale(x)", data).X)
    assert_array_equal(design.var_weights, data["claims"])
    assert_array_equal(design.freq_weights, np.ones(90))
    assert design.weight_columns == (None, "claims")
    assert design.build_rows({"x": [1, 2, 3], "claims": [4, 0, None]}).var_weights.tolist() == [4, 1, 1]
    assert design.build_rows({"x": [1]}).var_weights.tolist() == [1]


@pytest.mark.parametrize("weight_keyword", ["freq_weights", "var_weights"])
def test_invalid_weights_are_rejected(weight_keyword):
    data = {"y": [1, 2], "negative": [1, -2], "zero": [0, 0]}
    for weights, message in [
        ("negative", "'negative' is negative in row 1"),
        ("zero", "No rows are left"),
        ("w", "no column 'w'"),
        (np.ones(2), "name of a column"),
    ]:
        with pytest.raises(DataError, match=message):
            build_test_design("y ~ 1", data, **{weight_keyword: weights})


def test_size_limits_are_enforced():
    row_count = 300_000
    data = pd.DataFrame({"y": np.zeros(row_count), "id": np.arange(row_count)})
    for rhs, message in [
        ("C(id)", r"'C\(id\)' needs at least 300,000 columns, and the limit is 500"),
        ("C(id % 30):C(id % 31)", "930 columns"),
        ("C(id % 400)", "100,000,000 cells"),
    ]:
        with pytest.raises(DataError, match=message):
            build_test_design(f"y ~ {rhs}", data)
    with pytest.raises(DataError, match="at least 501 columns"):
        build_test_design("y ~ C(id % 251) + C(id // 8 % 251)", data[:3000])
    with pytest.raises(DataError, match="at least 501 columns"):
        build_test_design("y ~ C(id % 251):id + C(id // 8 % 250)", data[:3000])
    assert build_test_design("y ~ C(id % 251) + C(id // 8 % 250)", data[:3000]).X.shape == (3000, 500)
    with pytest.raises(DataError, match="5,000,001 rows"):
        build_test_design("y ~ 1", {"y": np.zeros(limits.MAX_ROWS + 1, dtype=bool)})
