"""The lines of a file that `generate --data` writes."""

from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.data.layouts.columns import KNOWN
from detalign.data.layouts.values import normal
from detalign.data.prompts import Prompt, SkippedRow
from detalign.data.tokenize.encoding import Encoder
from detalign.generation.answer_file.stored_answers import stored_answers
from detalign.generation.judges.base import Response

_OWN_COLUMNS = ("prompt", "responses", "finished", "scores", "skipped")


def answered_row(
    encoder: Encoder, tokenizer: Any, folder: Path, responses: list[Response], scores: list[float | None] | None
) -> dict[str, Any]:
    """For a file in `folder`."""
    prompt = responses[0].prompt
    if any(response.prompt.conversation.prompt != prompt.conversation.prompt for response in responses):
        raise InputError(
            f"The environment's `reset` gave the answers to {prompt.origin} different observations, and a row holds "
            "one prompt. Take the task from the row's columns, or set `--answers 1`."
        )
    conversation, answers = prompt.conversation, [response.completion for response in responses]
    row: dict[str, Any] = {
        "prompt": stored_prompt(prompt),
        **({"images": [image.reference(folder) for image in prompt.images]} if prompt.images else {}),
        "responses": stored_answers(answers, conversation, encoder, tokenizer),
        "finished": [answer.stopped for answer in answers],
    }
    context = {"scores": scores, "tools": conversation.tools, "chat_template_kwargs": conversation.template_settings}
    row |= {name: value for name, value in context.items() if value}
    return row | other_columns({name: cell for name, cell in prompt.columns.items() if name != prompt.image_column})


def stored_prompt(prompt: Prompt) -> str | list[dict[str, Any]]:
    is_text = prompt.is_text and len(prompt.conversation.prompt) == 1 and not prompt.images
    return prompt.text if is_text else prompt.messages


def skipped_row(row: SkippedRow, judged: bool) -> dict[str, Any]:
    empty: dict[str, Any] = {"prompt": None, "responses": [], "finished": []} | ({"scores": []} if judged else {})
    return empty | {"skipped": row.reason} | other_columns(row.columns)


def other_columns(columns: dict[str, Any]) -> dict[str, Any]:
    row = {}
    for name, value in columns.items():
        if normal(name) == "split" or normal(name) not in {*KNOWN, *_OWN_COLUMNS}:
            row[name] = value
        elif KNOWN.get(normal(name)) in ("completion", "chosen", "rejected", "label"):
            row[f"original_{name}"] = value  # under its own name, training would read it in place of the answers
    return row
