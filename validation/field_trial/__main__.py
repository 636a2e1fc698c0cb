"""Make default calls on public data, and list the answers that an economist would not believe.

The exit status is 1 if a call failed or a density is a comb. See docs/field-trial.md.
"""

import argparse
import sys
from pathlib import Path

from joblib import Parallel, delayed

from validation.field_trial import report
from validation.field_trial.calls import ESTIMATORS
from validation.field_trial.cases import SETS, TAGS, catalogue
from validation.field_trial.figures import draw_sheets
from validation.field_trial.runner import run_case


def build_parser():
    parser = argparse.ArgumentParser(prog="python -m validation.field_trial", description=__doc__)
    add = parser.add_argument
    add("--set", choices=[*SETS, "all"], default="all", help="the data sets (default: all)")
    add("--quick", action="store_true", help="only the quick part of the tuning set")
    add("--only", nargs="+", metavar="NAME", help=f"tables, or tags: {', '.join(TAGS)}")
    add(
        "--estimators",
        nargs="+",
        choices=ESTIMATORS,
        default=ESTIMATORS,
        metavar="NAME",
        help=f"any of {', '.join(ESTIMATORS)}",
    )
    add("--jobs", type=int, default=1, help="data sets at a time; -1 is one a core (default: 1)")
    add("--csv", type=Path, metavar="PATH", help="write a row for each call")
    add("--figures", type=Path, metavar="DIR", help="draw contact sheets")
    return parser


def chosen_cases(parser, arguments):
    cases = catalogue()
    if arguments.only:
        wanted = set(arguments.only)
        if unknown := wanted - {*TAGS, *(case.name for case in cases)}:
            parser.error(f"no table or tag is named {', '.join(sorted(unknown))}")
        cases = [case for case in cases if wanted & {case.name, *case.tags}]
    if arguments.quick:
        cases = [case for case in cases if case.quick]
    return [case for case in cases if arguments.set in ("all", case.set)]


def main(words=None):
    parser = build_parser()
    arguments = parser.parse_args(words)
    if arguments.jobs == 0:
        parser.error("--jobs cannot be 0")
    if arguments.csv and not arguments.csv.parent.is_dir():  # find out before the run, not after
        parser.error(f"there is no folder {arguments.csv.parent}")
    tasks = [
        delayed(run_case)(case, arguments.estimators, sketched=bool(arguments.figures))
        for case in chosen_cases(parser, arguments)
    ]

    records = []
    for finished in Parallel(arguments.jobs, return_as="generator")(tasks):
        records += finished
        for record in finished:
            for line in report.flag_lines(record):
                print(line, flush=True)
    if not records:
        parser.error("these options leave no call to make")

    print(f"\n{report.counts(records)}")
    if arguments.csv:
        report.as_table(records).to_csv(arguments.csv, index=False)
    if arguments.figures:
        draw_sheets(records, arguments.figures)
    return report.exit_status(records)


if __name__ == "__main__":
    sys.exit(main())
