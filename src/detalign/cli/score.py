"""`detalign score`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from detalign.cli.model_options import Columns, FetchImages, ImageRoot, Model, TrustRemoteCode, parse_columns
from detalign.cli.options import Overwrite
from detalign.common.terminal import results, visible


def score(
    model: Model,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="Pairs, single answers or lists, in any layout that training reads.")
    ],
    output: Annotated[Path, typer.Option(metavar="OUT.jsonl", help="Gets a line for each row of DATA.")],
    column: Columns = None,
    image_root: ImageRoot = None,
    fetch_images: FetchImages = False,
    max_length: Annotated[
        int | None, typer.Option(min=2, help="Truncates longer rows, as training does. Without it, none is cut.")
    ] = None,
    overwrite: Overwrite = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score the answers of each row with a reward model."""
    from detalign.api.scoring import score

    columns, counts = parse_columns(column), Counter[str]()
    rows = score(
        model,
        data,
        output,
        columns=columns,
        image_root=image_root,
        fetch_images=fetch_images,
        max_length=max_length,
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
    )
    for row in rows:
        if (chosen := row.get("chosen")) is not None:
            counts.update(pairs=1, half_wins=(chosen > row["rejected"]) + (chosen >= row["rejected"]))
        scores = [value for value in row.get("scores", [row.get("score")]) if value is not None]
        counts.update(answers=len(scores), total=sum(scores))
    parts = []
    if pairs := counts["pairs"]:
        parts.append(f"{pairs:,} pairs scored, and the chosen answer wins {counts['half_wins'] / pairs / 2:.1%}")
    if answers := counts["answers"]:
        parts.append(f"{answers:,} answers scored, with a mean of {counts['total'] / answers:.3g}")
    results.print(visible(f"{'; '.join(parts)}: {output}"))
