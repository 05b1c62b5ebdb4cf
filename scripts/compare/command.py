"""The command from end to end: reads the runs, prints their table, and writes the files that were asked for."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from halfstep.engine.evaluation.tables import Table
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.engine.runtime.text import printable
from halfstep.scripts import runs
from halfstep.scripts.compare import table
from halfstep.scripts.compare.summaries import Run, grouped, read_run, warnings_about


def compare(paths: Sequence[Path], outputs: dict[str, Path | None]) -> None:
    found = _read(runs.run_folders(paths, "Give the folders that hold a run's config.yaml, or a parent of those."))
    if not found:
        raise UserError("none of these runs can be read.")
    groups, warnings = _print(found)
    rows = [dataclasses.asdict(run.row) for run in found]
    if path := outputs["json"]:
        write_text(path, to_json(rows, indent=2))
    if path := outputs["csv"]:
        rows = [{"run": row["run"], **row.pop("settings"), **row} for row in rows]
        cells = [[str(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
        Table(list(rows[0]), cells).write_csv(path)
    if path := outputs["markdown"]:
        write_text(path, table.as_markdown(groups, warnings))
    if path := outputs["plot"]:
        from halfstep.scripts.compare.plot import save_plot  # matplotlib takes a second to load

        save_plot(groups, path)


def print_table(folders: Sequence[Path]) -> None:
    """For a sweep, whose jobs may have failed before they wrote anything."""
    if found := _read([folder for folder in folders if (folder / "config.yaml").is_file()]):
        print()
        _print(found)


def _read(folders: Sequence[Path]) -> list[Run]:
    found = []
    for folder in folders:
        try:
            found.append(read_run(folder))
        except UserError as error:
            print(printable(f"warning: left out: {error}"), file=sys.stderr)
    return found


def _print(found: Sequence[Run]) -> tuple[table.Groups, list[str]]:
    groups, warnings = grouped(found), warnings_about(found)
    for warning in warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)
    print(table.for_terminal(groups), *table.notes_on(groups), sep="\n", flush=True)
    return groups, warnings
