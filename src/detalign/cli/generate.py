"""`detalign generate`."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from detalign.cli import model_options
from detalign.common.errors import InputError
from detalign.common.terminal import results, visible, warn


def generate(
    model: model_options.Model,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="The user's turn. Repeat it for several answers.")
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image that `--prompt` asks about. Repeat it for several."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system turn.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="0 takes the likeliest token each time. [default: 0; 1 with --data or --answers]"),
    ] = None,
    top_p: model_options.TopP = 1.0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="The sampling seed. [default: random; 0 with --data]")
    ] = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
    answers: model_options.Answers = 1,
    data: model_options.Prompts = None,
    output: Annotated[
        Path | None, typer.Option(metavar="OUT.jsonl", help="Gets a line for each row of FILE, and is a dataset.")
    ] = None,
    judge: model_options.Judge = None,
    column: model_options.Columns = None,
    image_root: model_options.ImageRoot = None,
    fetch_images: model_options.FetchImages = False,
    devices: Annotated[
        int | None, typer.Option(min=1, help="Processes that share FILE's prompts. [default: one for each GPU]")
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="A vLLM server with this model, which answers FILE's prompts.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discards OUT, instead of resuming it.")] = False,
    max_tokens_per_batch: model_options.MaxTokensPerBatch = None,
    tools: model_options.Tools = None,
    environment: model_options.Environment = None,
    max_turns: model_options.MaxTurns = None,
    tool_timeout: model_options.ToolTimeout = None,
    tool_concurrency: model_options.ToolConcurrency = None,
) -> None:
    """Answer a prompt, or every prompt of a file, through the model's own chat template."""
    from detalign.api.generation import generate

    if data is not None and not prompt and not output:
        raise InputError("`--data` needs `--output`, the file that gets the answers, such as answers.jsonl.")
    found = cast(Any, generate)(  # its overloads take `prompt` or `data`, and it refuses both
        model,
        prompt or None,
        images=image or (),
        data=data,
        output=output,
        judge=model_options.parse_judge(judge),
        columns=model_options.parse_columns(column),
        image_root=image_root,
        fetch_images=fetch_images,
        devices=devices,
        server=server,
        overwrite=overwrite,
        system=system,
        answers=answers,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        max_tokens_per_batch=max_tokens_per_batch,
        trust_remote_code=trust_remote_code,
        tools=tools,
        environment=environment,
        max_turns=max_turns,
        tool_timeout=tool_timeout,
        tool_concurrency=tool_concurrency,
    )
    if prompt:
        print("\n\n".join(map(visible, found)), flush=True)
    elif os.environ.get("RANK", "0") == "0":
        results.print(visible(f"{_summary(found)} They are in {output}"))


def _summary(rows: Iterable[dict[str, Any]]) -> str:
    counts: Counter[str] = Counter()
    for row in rows:
        scores = [score for score in row.get("scores", []) if score is not None]
        counts.update(prompts=bool(row["responses"]), answers=len(row["responses"]), cut=row["finished"].count(False))
        counts.update(unscored=row.get("scores", []).count(None), scored=len(scores), ranked=len(set(scores)) > 1)
        counts.update(total=sum(scores), best=max(scores, default=0), judged=bool(scores))
        turns = (turn for answer in row["responses"] if isinstance(answer, list) for turn in answer)
        counts.update(calls=sum(turn["role"] == "tool" for turn in turns))
    if counts["cut"]:
        warn(f"{counts['cut']:,} answers were cut off at `--max-new-tokens`. Training does not take them as finished.")
    if counts["unscored"]:
        warn(f"The judge gave no score to {counts['unscored']:,} answers.")
    summary = f"{counts['answers']:,} answers to {counts['prompts']:,} prompts"
    summary += f", with {counts['calls']:,} tool calls." if counts["calls"] else "."
    if counts["scored"]:
        summary += f" Their mean score is {counts['total'] / counts['scored']:.3g}"
        if counts["answers"] > counts["prompts"]:
            summary += f", and that of each prompt's best {counts['best'] / counts['judged']:.3g}"
            summary += f". Scores differ within {counts['ranked']:,} prompts"
        summary += "."
    return summary
