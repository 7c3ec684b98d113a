"""Run the benchmarks, and generate the tables of docs/benchmarks.md from their stored results."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import coverage_report
from benchmarks.provenance import compute_source_hash
from benchmarks.report import DOCUMENT_PATH, render_document
from benchmarks.runner import get_status, run_cases
from benchmarks.store import RESULTS_PATH, load_records
from benchmarks.suite import Suite
from benchmarks.suites import SUITES

RESULT_FORMATTERS = {"coverage": coverage_report.format_design}  # other suites print JSON


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def build_parser(suite_names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--results", type=Path, metavar="FILE", help="the data file (default: benchmarks/results.json)")
    commands = parser.add_subparsers(dest="command", required=True)

    list_parser = commands.add_parser("list", parents=[common], help="show the status of each case's stored result")
    list_parser.add_argument("suites", nargs="*", choices=suite_names)

    run_parser = commands.add_parser("run", parents=[common], help="run the cases that have no current result")
    run_parser.add_argument("suite", choices=suite_names)
    run_parser.add_argument("cases", nargs="*", metavar="CASE", help="a case name or glob (default: all)")
    run_parser.add_argument("--force", action="store_true", help="also run the cases whose result is current")
    run_parser.add_argument(
        "--data-sets",
        type=parse_positive_integer,
        metavar="N",
        help="the number of data sets in a simulation; the results are saved only if --results is given",
    )
    run_parser.add_argument(
        "--jobs", type=parse_positive_integer, metavar="N", help="processes for a simulation (default: all cores)"
    )

    report_parser = commands.add_parser("report", parents=[common], help="rewrite the generated parts of the docs")
    report_parser.add_argument("--output", type=Path, metavar="FILE", help="default: docs/benchmarks.md")
    return parser


def print_statuses(suites: list[Suite], results_path: Path) -> None:
    records = load_records(results_path)
    for suite in suites:
        source_hash = compute_source_hash(suite)
        for name, case in suite.cases.items():
            record = records.get(suite.name, {}).get(name)
            status = get_status(record, source_hash, case.data_set_count)
            print(f"{suite.name:11} {name:34} {status:9} {record['commit'] if record else ''}".rstrip())


def main(argv: list[str] | None = None, suites: dict[str, Suite] = SUITES) -> int:
    parser = build_parser(list(suites))
    arguments = parser.parse_args(argv)
    results_path = arguments.results or RESULTS_PATH
    if arguments.command == "list":
        print_statuses([suites[name] for name in arguments.suites or suites], results_path)
        return 0
    if arguments.command == "report":
        if not results_path.exists():
            parser.error(f"The data file {results_path} does not exist")
        document = render_document(DOCUMENT_PATH.read_text(encoding="utf-8"), load_records(results_path))
        (arguments.output or DOCUMENT_PATH).write_text(document, encoding="utf-8")
        return 0

    suite = suites[arguments.suite]
    try:
        case_names = suite.select_cases(arguments.cases)
    except ValueError as error:
        parser.error(str(error))
    if (arguments.data_sets or arguments.jobs) and not any(case.data_set_count for case in suite.cases.values()):
        parser.error(f"--data-sets and --jobs apply to simulations, and {suite.name} has none")
    if arguments.data_sets and not arguments.results:
        print("Trial run: with --data-sets, results are saved only if --results is given")
        results_path = None
    failed_names = run_cases(
        suite,
        case_names,
        results_path,
        force=arguments.force,
        data_set_count=arguments.data_sets,
        job_count=arguments.jobs or -1,
        format_result=RESULT_FORMATTERS.get(suite.name, json.dumps),
    )
    if failed_names:
        print(f"These cases of {suite.name} raised an error: {', '.join(failed_names)}", file=sys.stderr)
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
