"""A progress line that updates in place, for terminals."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from singe.train.display import Display


class Live(Display):
    _seconds_between_draws = 0.2

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._progress = Progress(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            TimeRemainingColumn(compact=True, table_column=Column(no_wrap=True)),
            TextColumn("{task.fields[results]}", markup=False, table_column=Column()),
            console=self._console,
            auto_refresh=False,  # a drawing thread would compete with the step for a core
            transient=True,
            expand=True,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("", results="")

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def begin(self, label: str, batches: int) -> None:
        super().begin(label, batches)
        self._progress.reset(self._task, total=batches, description=label, results="starting")
        self._progress.start()

    def close(self) -> None:
        self._progress.stop()

    def _draw(self, done: int, results: str) -> None:
        self._progress.update(self._task, completed=done, results=results, refresh=True)
