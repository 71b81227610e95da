"""Whether `generate --data` can go on from the answers that a file holds."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.files import hash_file, json_line
from detalign.config.judge import JudgeSettings
from detalign.config.user_code import file_of
from detalign.data.prompts import Asked, SkippedRow
from detalign.generation.answer_file.rows import other_columns, stored_prompt

JUDGE_IDENTITY = "judge_identity"
TOOLS = "the tools"


def differs_only_by_truncation(
    stored: dict[str, Any], digest: str, rows: Iterable[dict[str, Any]], data: Iterable[Asked | SkippedRow], room: float
) -> bool:
    """Where the data was hashed after long prompts had been cut, the file's rows are compared with the data instead.

    `room` is the longest prompt that was left whole.
    """
    if not stored["settings"].get("hashed_cut_prompts") or stored["settings"]["data"] == digest:
        return False
    has_long = False
    for row, asked in itertools.zip_longest(rows, data):
        if asked is None or (row is None and stored["finished"]):
            return False
        prompt = asked.prompt
        has_long |= len(asked.ids[0]) > room if isinstance(asked, Asked) else bool(prompt)
        if row and row["responses"]:
            expected = prompt and {"prompt": stored_prompt(prompt)} | other_columns(prompt.columns)
            if not expected or json_line(expected) != json_line({key: row.get(key) for key in expected}):
                return False
    return has_long


def must_score_again(
    stored: dict[str, Any], settings: dict[str, Any], judge: JudgeSettings | None, output: Path
) -> bool:
    """True if the judge has its old name and other content. Any other change is refused."""
    before = {TOOLS: None} | stored["settings"]
    if "judge_file" not in before:
        is_same = before[JUDGE_IDENTITY] == settings[JUDGE_IDENTITY]
    else:  # only a function's file was hashed
        file = file_of(judge.function) if judge and judge.function else None
        is_same = file is not None and before["judge_file"] == {file.name: hash_file(file)}
        is_same &= before["judge"] == settings["judge"]
    free = (JUDGE_IDENTITY, "judge") if is_same else (JUDGE_IDENTITY,)
    if changed := [key for key, value in settings.items() if key not in free and before.get(key, value) != value]:
        raise InputError(
            f"{output} holds answers from other settings: {', '.join(changed)} changed since. Undo that to go "
            "on, give another `--output`, or `--overwrite` to start again."
        )
    return bool(judge) and not is_same
