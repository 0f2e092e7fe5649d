"""A file of delimited text as named columns of cells, before they are given types."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from singe.core.files import PathLike
from singe.data.sources.tables import dialect, raw_table, rows, stray_quotes

AUTO = "auto"
"""The `quote` that is the double quote, with a check for stray ones."""


class Sheet:
    """`columns`, `delimiter`, `quote` and `skip` are as for `CSV`.

    `expected` are names that the header should have. With `keep_blank`, blank rows are rows too.
    """

    def __init__(
        self,
        content: str,
        path: PathLike,
        columns: Sequence[str] | None,
        delimiter: str | None,
        quote: str | None,
        skip: int | None,
        *,
        expected: Collection[str] = (),
        keep_blank: bool = False,
    ) -> None:
        mark, width = '"' if quote == AUTO else quote, len(columns) if columns else None
        self.dialect = dialect.find(content, path, width, delimiter, skip, mark, expected)
        found = self.dialect
        split = rows.split(content, found.delimiter, path, found.skip, mark, keep_blank)
        self.table = raw_table.cut(split, path, columns)
        self._path, self._checks_quotes = path, quote == AUTO

    def stray_quotes(self, numeric: Collection[str], missing: Collection[str]) -> str | None:
        """A warning, if quotes seem to have merged rows. `numeric` names the columns of numbers."""
        if not self._checks_quotes:
            return None
        places = zip(self.table.columns, self.table.positions, strict=True)
        positions = [position for name, position in places if name in numeric]
        spanning, delimiter = self.table.spanning, self.dialect.delimiter
        return stray_quotes.warning(spanning, positions, missing, delimiter, self._path)
