"""`detalign split`."""

from pathlib import Path
from typing import Annotated

import typer

from detalign.api.arguments import checked
from detalign.cli.model_options import Columns, ImageRoot, parse_columns
from detalign.cli.options import Overwrite
from detalign.common.terminal import results, visible
from detalign.config.sections import Source


def split(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, glob, folder or Hub id that training reads.")],
    train: Annotated[Path, typer.Option(metavar="TRAIN.jsonl", help="Gets the rows to train on.")],
    test: Annotated[Path, typer.Option(metavar="TEST.jsonl", help="Gets the rows that are set aside.")],
    fraction: Annotated[float, typer.Option(help="The share of rows to set aside.")] = 0.1,
    column: Columns = None,
    image_root: ImageRoot = None,
    subset: Annotated[str | None, typer.Option(help="A workbook's sheet, or a dataset's subset.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Set rows aside for a final test. No prompt is in both files."""
    from detalign.data.splits.set_aside import set_aside

    given = {"path": data, "columns": parse_columns(column), "subset": subset, "image_root": image_root}
    source = checked(Source, given, "data")
    results.print(visible(set_aside(source, train, test, fraction, overwrite)))
