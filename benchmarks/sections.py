"""Each `render_*` function yields the tables and sentences of one suite, from at least one record."""

import math
from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.markdown import Row, format_records, join_words
from benchmarks.store import Record
from benchmarks.suite import Result
from benchmarks.suites.workers import PEERS, PRIORS

# The aims, as ratios of the best peer to pmmstan.
MIN_MEAN_SPEED_RATIO, MIN_SPEED_RATIO, MIN_ERROR_RATIO, MIN_SCALE_SPEED_RATIO = 20, 10, 10, 5
SCALE_AIM_CASES = {
    "columns": "100 columns",
    "levels-poisson": "300 Poisson levels",
    "predictions-bernoulli": "100,000 new logistic rows",
    "predictions-gamma": "100,000 new gamma rows",
}


def render_rivals(records: dict[str, Record]) -> Iterator[str]:
    def build_estimator_rows(record: Record) -> Iterator[Row]:
        for index, (name, scores) in enumerate(record["result"]["estimators"].items()):
            yield [
                "" if index else record["result"]["label"],
                "`aup`" if name == "aup" else name,
                *(f"{scores[key]:.3f}" for key in ("bias", "bias_se", "rmse_ratio")),
                *(f"{scores[key]:.1%}" for key in ("missing_fraction", "out_of_range_fraction")),
            ]

    def build_coverage_rows(record: Record) -> Iterator[Row]:
        result = record["result"]
        cells = ["{mean:.3f} ({min:.3f})".format_map(result[key]) for key in ("coverage_mean", "coverage_new")]
        yield [result["label"], f"{record['data_set_count']:,}", *cells]

    header = ["Design", "Estimate", "Bias", "its standard error", "RMSE over the MLE's", "No estimate", "Out of range"]
    yield format_records(header, records, build_estimator_rows)
    yield "The same runs give the coverage of the default 95% intervals: the mean over rows, and the worst in brackets."
    yield format_records(["Design", "Data sets", "Mean covered", "New value covered"], records, build_coverage_rows)


def render_designs(records: dict[str, Record]) -> Iterator[str]:
    def build_rows(record: Record) -> Iterator[Row]:
        result, keys = record["result"], ("mle_bias", "aup_bias", "aup_bias_se", "rmse_ratio", "min_coverage")
        yield [result["label"], f"{record['data_set_count']:,}", *(f"{result[key]:.3f}" for key in keys)]

    header = ["Design", "Data sets", "MLE's bias", "`aup`'s", "its standard error", "RMSE over the MLE's"]
    yield format_records([*header, "Least coverage"], records, build_rows)
    results = {name: record["result"] for name, record in records.items()}
    failures = [f"{count} in {name}" for name, result in results.items() if (count := result["failed_fit_count"])]
    yield f"Failed fits: {join_words(failures)}." if failures else "No fit failed."
    substitutions = [
        "a bias of {bias:.3f} and an RMSE ratio of {rmse_ratio:.3f} in {0}".format(name, **result["half_limit"])
        for name, result in results.items()
        if "half_limit" in result
    ]
    if substitutions:
        yield f"Counting each non-detect as half its limit gives {', and '.join(substitutions)}."


def render_first_fits(records: dict[str, Record]) -> Iterator[str]:
    (record,) = records.values()
    pmmstan, rstanarm = (record["result"]["seconds"][tool] for tool in ("pmm", "rstanarm"))
    yield (
        f"That takes {pmmstan:.1f} s, and rstanarm takes {rstanarm:.1f} s: {rstanarm / pmmstan:.1f} times as long. "
        f"Measured at `{record['commit']}`."
    )


def render_speed(records: dict[str, Record]) -> Iterator[str]:
    def build_rows(record: Record) -> Iterator[Row]:
        result = record["result"]
        yield [
            result["label"],
            *(f"{result['seconds'][tool]:.2f}" if tool in result["seconds"] else "" for tool in PEERS + PRIORS),
            f"{result['speed_ratio']:.1f}",
            *(f"{result['errors'][tool]:.1e}" for tool in ("best_peer", *PRIORS)),
            f"{result['error_ratio']:.0f}",
        ]

    times = [f"{tool} s" for tool in ("rstanarm", "Bambi", "brms", *PRIORS)]
    yield format_records(["Case", *times, "Faster by", "Best peer error", *PRIORS, "Smaller by"], records, build_rows)
    results = [record["result"] for record in records.values()]
    ratios = [result["speed_ratio"] for result in results]
    yield (
        f"The geometric mean is {geometric_mean(ratios):.1f} times faster and the least is {min(ratios):.1f}. "
        f"The aims are {MIN_MEAN_SPEED_RATIO} and {MIN_SPEED_RATIO}; "
        "the noise in timing can put a figure near its aim on either side of it."
    )
    exceptions = [
        f"{result['label']} ({result['error_ratio']:.2g} times)"
        for result in results
        if result["error_ratio"] < MIN_ERROR_RATIO
    ]
    yield (
        f"The aim of an error {MIN_ERROR_RATIO} times smaller than the peers' is met in every case"
        + (f" except {join_words(exceptions)}." if exceptions else ".")
    )


def render_engines(records: dict[str, Record]) -> Iterator[str]:
    def build_rows(record: Record) -> Iterator[Row]:
        result = record["result"]
        for prior in PRIORS:
            engines = [result[prior][engine] for engine in ("embedded", "cmdstan")]
            times, errors = [f"{each['seconds']:.2f}" for each in engines], [f"{each['error']:.1e}" for each in engines]
            yield [result["label"], prior, *times, *errors]

    header = ["Case", "Prior", "Embedded s", "CmdStan s", "Embedded error", "CmdStan error"]
    yield format_records(header, records, build_rows)


def build_scale_rows(record: Record) -> Iterator[Row]:
    def format_cells(values: dict[str, float], specification: str, unit: str = "") -> list[str]:
        columns = [[values[tool] for tool in tools if tool in values] for tools in (PRIORS, *zip(PEERS, strict=True))]
        return [" and ".join(f"{value:{specification}}" for value in cell) + unit if cell else "" for cell in columns]

    result = record["result"]
    pmmstan, *peers = format_cells(result["seconds"], ".1f", " s")
    if "peak_megabytes" in result:
        pmmstan += f", in at most {result['peak_megabytes']:.0f} MB"
    if "prediction_megabytes" in result:
        pmmstan += f", at most {result['prediction_megabytes']:.0f} MB above the fit"
    yield [result["label"], pmmstan, *peers]
    if "errors" in result:
        yield ["Its error", *format_cells(result["errors"], ".1e")]


def compute_time_fraction(result: Result) -> float:
    """Return the time under the slower prior, divided by the fastest peer's."""
    seconds = result["seconds"]
    return max(seconds[prior] for prior in PRIORS) / min(seconds[peer] for peer in PEERS if peer in seconds)


def render_scale(records: dict[str, Record]) -> Iterator[str]:
    yield format_records(["Case", "pmmstan", "rstanarm", "Bambi", "brms"], records, build_scale_rows)
    results = {name: record["result"] for name, record in records.items()}
    if validated := [name for name in results if "sd_over_mcse" in results[name]]:
        sd_ratios, z_scores = (
            [value for name in validated for value in results[name][key]] for key in ("sd_over_mcse", "long_run_z")
        )
        yield (
            f"With {join_words(SCALE_AIM_CASES[name] for name in validated)}, the standard deviation over seeds is "
            f"{min(sd_ratios):.2f} to {max(sd_ratios):.2f} times `mcse`, and the difference from a run of 10,000 draws "
            f"is {min(z_scores):.2f} to {max(z_scores):.2f} times its standard error."
        )
    fractions = [
        f"{compute_time_fraction(results[name]):.2f} for {label}"
        for name, label in SCALE_AIM_CASES.items()
        if name in results
    ]
    if fractions:
        yield (
            f"The aim at this scale is at most {1 / MIN_SCALE_SPEED_RATIO:.2f} of the best peer's time. "
            f"The slower prior takes {join_words(fractions)}."
        )


def format_seconds(seconds: float) -> str:
    """Round to two significant digits, with zero to three decimals."""
    exponent = math.floor(math.log10(float(f"{seconds:.2g}")))
    return f"{seconds:.{min(3, max(0, 1 - exponent))}f}"


def render_calls(records: dict[str, Record]) -> Iterator[str]:
    def build_rows(record: Record) -> Iterator[Row]:
        return ([label, format_seconds(seconds)] for label, seconds in record["result"].items())

    yield format_records(["Call", "Seconds"], records, build_rows)
