"""`halfstep compare`: one table of runs, with only the settings in which they differ."""

import argparse
import csv
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.engine.runtime.text import printable, spreadsheet_cell
from halfstep.scripts.compare.summaries import Summary, group_seeds, summarize, warnings_about
from halfstep.scripts.compare.table import Groups, as_markdown, for_terminal, notes_on
from halfstep.scripts.options import output_file
from halfstep.scripts.runs import Run, find_runs


def main(argv: list[str]) -> int:
    options = _parse(argv)
    paths = [Path(path).expanduser() for path in options.paths]
    runs = find_runs(paths, "Give the folders that hold a run's config.yaml, or a parent of those.")
    summaries = _summarize_readable(runs)
    if not summaries:
        raise UserError("none of these runs can be read.")
    groups, warnings = group_seeds(summaries), warnings_about(summaries)
    _print(groups, warnings)
    if options.json:
        write_text(options.json, to_json([each.figures | {"settings": each.settings} for each in summaries], indent=2))
    if options.csv:
        write_text(options.csv, _as_csv(summaries))
    if options.markdown:
        write_text(options.markdown, as_markdown(groups, warnings))
    if options.plot:
        from halfstep.scripts.compare.plot import save_plot  # matplotlib takes a second to load

        save_plot(groups, options.plot)
    return 0


def print_table(folders: Sequence[Path]) -> None:
    """For a sweep, whose jobs may have failed before they wrote anything."""
    summaries = _summarize_readable([Run(folder) for folder in folders if (folder / "config.yaml").is_file()])
    if summaries:
        print()
        _print(group_seeds(summaries), warnings_about(summaries))


def _summarize_readable(runs: Sequence[Run]) -> list[Summary]:
    summaries = []
    for run in runs:
        try:
            summaries.append(summarize(run))
        except UserError as error:
            print(printable(f"warning: left out: {error}"), file=sys.stderr)
    return summaries


def _print(groups: Groups, warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)
    print(for_terminal(groups), *notes_on(groups), sep="\n", flush=True)


def _as_csv(summaries: Sequence[Summary]) -> str:
    rows = [{"run": each.figures["run"], **each.settings, **each.figures} for each in summaries]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(spreadsheet_cell(str(cell)) if isinstance(cell, str | list) else cell for cell in row.values())
    return text.getvalue()


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep compare",
        description="Prints a row for each run, finished or not. Seeds of one setting share a row.",
        epilog="See docs/comparing.md.",
    )
    parser.add_argument("paths", nargs="+", metavar="RUN_OR_FOLDER", help="the first run is the baseline for speed")
    outputs = {"json": "a list of the runs", "csv": "a row for each run", "markdown": "the table", "plot": "a PNG"}
    for name, what in outputs.items():
        parser.add_argument(f"--{name}", type=output_file, metavar="FILE", help=f"also write {what}")
    return parser.parse_intermixed_args(argv)
