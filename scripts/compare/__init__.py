"""`halfstep compare`: a table of runs and one of evaluations, with only the settings in which they differ."""

import argparse
import csv
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.engine.runtime.text import printable, spreadsheet_cell
from halfstep.scripts.compare.comparison import Comparison, comparisons_of
from halfstep.scripts.compare.summaries import Summary, summarize
from halfstep.scripts.compare.table import as_markdown, for_terminal
from halfstep.scripts.compare.terminal import terminal_width
from halfstep.scripts.options import output_file
from halfstep.scripts.runs import Run, find_runs


def main(argv: list[str]) -> int:
    options = _parse(argv)
    advice = "Give the folders that hold the config.yaml of a run or an evaluation, or a parent of those."
    runs = find_runs(options.paths, advice, with_evaluations=True)
    summaries = _summarize_readable(runs)
    if not summaries:
        raise UserError("none of these runs can be read.")
    baseline = _baseline_runs(options.baseline, summaries) if options.baseline else []
    summaries += [summary for summary in baseline if summary not in summaries]
    comparisons = comparisons_of(summaries, baseline)
    _print(comparisons)
    entries = [summary for comparison in comparisons for summary in comparison.summaries]
    if options.json:
        write_text(options.json, to_json([each.figures | {"settings": each.settings} for each in entries], indent=2))
    if options.csv:
        write_text(options.csv, _as_csv(entries))
    if options.markdown:
        write_text(options.markdown, "\n".join(map(as_markdown, comparisons)))
    if options.plot:
        from halfstep.scripts.compare.plot import save_plot  # matplotlib takes a second to load

        save_plot(comparisons, options.plot)
    return 0


def print_table(folders: Sequence[Path]) -> None:
    """For a sweep, whose jobs may have failed before they wrote anything."""
    summaries = _summarize_readable([Run(folder) for folder in folders if (folder / "config.yaml").is_file()])
    if summaries:
        print()
        _print(comparisons_of(summaries))


def _summarize_readable(runs: Sequence[Run]) -> list[Summary]:
    summaries = []
    for run in runs:
        try:
            summaries.append(summarize(run))
        except UserError as error:
            print(printable(f"warning: left out: {error}"), file=sys.stderr)
    return summaries


def _baseline_runs(path: Path, summaries: Sequence[Summary]) -> list[Summary]:
    """They need not be among `summaries`. One that cannot be read is an error, and is not just left out."""
    runs = find_runs([path], "--baseline takes the folder of a training run, since an evaluation has no speed.")
    known = {summary.run.folder.resolve(): summary for summary in summaries}
    return [known.get(run.folder.resolve()) or summarize(run) for run in runs]


def _print(comparisons: Sequence[Comparison]) -> None:
    for comparison in comparisons:
        for warning in comparison.warnings:
            print(printable(f"warning: {warning}"), file=sys.stderr)
    print("\n\n".join(for_terminal(comparison, terminal_width()) for comparison in comparisons), flush=True)


def _as_csv(summaries: Sequence[Summary]) -> str:
    settings = dict.fromkeys(key for summary in summaries for key in summary.settings)
    rows = [{"run": each.figures["run"], **settings, **each.settings, **each.figures} for each in summaries]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(spreadsheet_cell(str(cell)) if isinstance(cell, str | list) else cell for cell in row.values())
    return text.getvalue()


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep compare",
        description="Prints a row for each run, finished or not, and for each evaluation. Seeds share a row.",
        epilog="See docs/reference/commands.md#compare.",
    )
    add = parser.add_argument
    add("paths", nargs="+", type=_folder, metavar="FOLDER", help="a run, an evaluation, or a folder of them")
    add("--baseline", type=_folder, metavar="RUN", help="measure speed against this (default: the ops=reference run)")
    outputs = {"json": "a list of the runs", "csv": "a row for each run", "markdown": "the table", "plot": "a PNG"}
    for name, what in outputs.items():
        add(f"--{name}", type=output_file, metavar="FILE", help=f"also write {what}")
    return parser.parse_intermixed_args(argv)


def _folder(text: str) -> Path:
    return Path(os.path.expanduser(text))
