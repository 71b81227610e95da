"""A row of any text layout, under our column names, as a Conversation."""

from typing import Any

from detalign.config.hyperparameters import RowKind
from detalign.data import limits
from detalign.data.conversation import (
    BLANK_ANSWER,
    BLANK_PROMPT,
    BrokenRow,
    Conversation,
    Turn,
    Unusable,
    common_length,
)
from detalign.data.layouts.turns import (
    as_number,
    as_text,
    as_tools,
    as_turns,
    decoded,
    is_null,
    is_transcript,
    transcript_turns,
)

Fields = dict[str, Any]

_NOT_SETTINGS = {"chat_template", "continue_final_message", "add_generation_prompt", "tokenize", "tools"}


class WrongKind(BrokenRow):
    """The rows are sound, but not what this method learns from."""


def read_conversation(layout: str, row: Fields, kind: RowKind) -> Conversation:
    if layout == "plain text":
        conversation = Conversation([], [as_turns(as_text(row["text"], "`text`"), "assistant", "`text`")], plain=True)
    elif layout == "pairs":
        conversation = _pair(row, row["chosen"], row["rejected"])
    elif layout == "rated pairs":
        conversation = _rated_pair(row)
    elif layout == "conversations":
        conversation = _whole(_with_system(row, _messages(row)), last_only=kind == "unpaired")
    else:
        conversation = _prompt_and_answers(row, kind)

    check_kind(kind, paired=len(conversation.answers) > 1, labelled="label" in row)
    if "label" in row and len(conversation.answers) == 1:
        conversation.label = read_label(row["label"], kind)
    conversation.margin = read_margin(row)
    return _with_context(conversation, row)


def read_prompt(layout: str, row: Fields) -> Conversation:
    """All before the row's last answer. It may have none, and what it has is not read unless it holds the prompt."""
    if layout == "plain text":
        raise Unusable("no prompt")
    if layout in ("pairs", "rated pairs"):
        answers = (row["chosen"], row["rejected"]) if layout == "pairs" else (row["response1"], row["response2"])
        asked = _pair(row, *answers)
    else:
        turns = _with_system(row, _prompt(row))
        if not turns:
            raise Unusable(BLANK_PROMPT)
        asked = _whole(turns, last_only=True) if turns[-1].role == "assistant" else Conversation(turns, [])
    return _with_context(Conversation(asked.prompt, [], plain=asked.plain), row)


def _with_context(conversation: Conversation, row: Fields) -> Conversation:
    """Checks the prompt, and adds the row's tools and template settings."""
    if not conversation.plain:
        asked = [turn for turn in conversation.prompt if turn.role != "system"] or conversation.prompt
        if all(turn.is_blank for turn in asked):
            raise Unusable(BLANK_PROMPT)
        if conversation.prompt[-1].role == "assistant":
            raise Unusable("the prompt ends with an assistant turn")
    conversation.tools = as_tools(row.get("tools") or _inner(row, "tools"))
    conversation.template_settings = decoded(row.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(conversation.template_settings, dict):
        raise BrokenRow("`chat_template_kwargs` must be a map.")
    if taken := sorted(_NOT_SETTINGS & conversation.template_settings.keys()):
        raise BrokenRow(f"`chat_template_kwargs` is for the template's own variables. Remove `{taken[0]}` from it.")
    return conversation


def check_kind(kind: RowKind, paired: bool, labelled: bool) -> None:
    if kind == "paired" and not paired and labelled:
        raise WrongKind(
            "these rows are unpaired, each one answer with a `label`, and this method needs pairs. "
            "Set `dpo_loss: kto` with the dpo entrypoint, or give `chosen` and `rejected`."
        )
    if kind != "supervised" and not paired and not labelled:
        needed = "`chosen` and `rejected`" if kind == "paired" else "a true or false `label`"
        raise WrongKind(
            f"these rows have one answer each, and this method needs {needed}. They suit the sft entrypoint."
        )


def read_label(value: Any, kind: RowKind) -> bool | None:
    word = "" if is_null(value) else str(value).strip().lower()
    if word in ("true", "false"):
        return word == "true"
    if kind == "supervised":
        return None  # a class or a rating, which says nothing about the answer
    if not word:
        raise Unusable("no label")
    if word not in ("1", "0", "1.0", "0.0", "yes", "no"):
        raise BrokenRow(f"`label` must be true or false, not {str(value)[:40]!r}.")
    return word in ("1", "1.0", "yes")


def read_margin(row: Fields) -> float:
    return 0.0 if _is_empty(row.get("margin")) else as_number(row["margin"], "`margin`")


def _is_empty(value: Any) -> bool:
    return is_null(value) or value == [] or (isinstance(value, str) and not value.strip())


def _inner(row: Fields, key: str) -> Any:
    """OpenAI's preference rows keep `messages` and `tools` inside `input`."""
    return row["prompt"].get(key) if isinstance(row.get("prompt"), dict) else None


def _messages(row: Fields) -> list[Turn]:
    return as_turns(decoded(row.get("messages"), "`messages`"), "user", "`messages`")


def _with_system(row: Fields, turns: list[Turn]) -> list[Turn]:
    if _is_empty(row.get("system")) or not turns or turns[0].role == "system":
        return turns
    return [Turn("system", as_text(row["system"], "`system`")), *turns]


def _prompt(row: Fields) -> list[Turn]:
    prompt, history = row.get("prompt"), decoded(row.get("history"), "`history`") or []
    if not isinstance(history, list):
        raise BrokenRow("`history` must be a list of turns, or of [question, answer] lists.")
    messages = _messages(row)
    if messages and (_is_empty(prompt) or messages[-1].role != "assistant"):
        return messages
    if prompt and isinstance(prompt, list) and all(isinstance(said, str) for said in prompt):
        # PaddleNLP: `src` has the user's turns, and `tgt` the assistant's between them.
        if len(history) != len(prompt) - 1:
            raise BrokenRow("the prompt is a list of texts, so `tgt` must hold one answer fewer than it has turns.")
        prompt, history = prompt[-1], [list(exchange) for exchange in zip(prompt, history, strict=False)]
    if history and all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": said} for pair in history for role, said in zip(roles, pair, strict=True)]
    earlier = as_turns(history, "user", "`history`")
    if is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
        return earlier + transcript_turns(prompt)[:-1]
    if not isinstance(prompt, list | dict) and not _is_empty(row.get("input")):
        prompt = "\n".join(filter(None, [as_text(prompt, "the prompt"), as_text(row["input"], "`input`")]))
    return earlier + as_turns(prompt, "user", "the prompt")


def _whole(turns: list[Turn], last_only: bool) -> Conversation:
    """Splits a conversation at its first answer, or its last."""
    starts = [i for i in range(1, len(turns)) if turns[i].role == "assistant" and turns[i - 1].role != "assistant"]
    # A greeting that follows only the system turn answers nothing, if a user speaks later.
    starts = [i for i in starts if any(turn.role == "user" for turn in turns[:i])] or starts
    if not starts:
        raise Unusable(BLANK_PROMPT if turns and turns[0].role == "assistant" else BLANK_ANSWER)
    start = starts[-1 if last_only else 0]
    return Conversation(turns[:start], [turns[start:]])


def _continued(row: Fields, prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """The whole conversation, whether or not the answer's column repeats the prompt."""
    spoken, repeated = ([turn for turn in turns if turn.role != "system"] for turns in (prompt, answer))
    if isinstance(row.get("prompt"), str) or (spoken and repeated[:1] == spoken[:1]):
        system = [turn for turn in prompt[:1] if turn.role == "system" != answer[0].role]
        return _with_system(row, system + answer)
    return _with_system(row, prompt + answer)


def _pair(row: Fields, chosen: Any, rejected: Any) -> Conversation:
    if is_transcript(chosen) and is_transcript(rejected):
        first, second = transcript_turns(chosen), transcript_turns(rejected)
    else:
        first, second = as_turns(chosen, "assistant", "`chosen`"), as_turns(rejected, "assistant", "`rejected`")
        if first and second and isinstance(chosen, str) and not row.keys() & {"prompt", "messages"}:
            return _plain_pair(chosen, second[0].content)
    prompt = _prompt(row)
    if prompt and prompt[-1:] in (first, second):  # `messages` is one whole conversation, kept for SFT
        prompt = prompt[:-1]
    if not first or not second:
        raise Unusable(BLANK_ANSWER)
    if first[0].role == second[0].role == "assistant" and prompt and first[: len(prompt)] != prompt:
        return Conversation(_with_system(row, prompt), [first, second])

    if first[0].role == "assistant" and len(first) == 1 and len(second) > 1:
        first = second[:-1] + first
    elif second[0].role == "assistant" and len(second) == 1 and len(first) > 1:
        second = first[:-1] + second
    first, second = _continued(row, prompt, first), _continued(row, prompt, second)
    shared = 0
    while shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
        shared += 1
    if first[shared].role != "assistant" or second[shared].role != "assistant":
        raise Unusable(
            BLANK_ANSWER if first[shared] == second[shared] else "the two conversations have different prompts"
        )
    return Conversation(first[:shared], [first[shared:], second[shared:]])


def _plain_pair(chosen: str, rejected: str) -> Conversation:
    """Two texts whose prompt is the words with which both start."""
    shared = chosen[: common_length(chosen, rejected)]
    cut = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    if not cut:
        raise Unusable("no prompt: the row has no such column, and its two texts do not start alike")
    answers = [[Turn("assistant", text[cut:])] for text in (chosen, rejected)]
    return Conversation([Turn("user", chosen[:cut])], answers, plain=True)


def _rated_pair(row: Fields) -> Conversation:
    if _is_empty(row["overall_preference"]):
        raise Unusable("no preference")
    preference = as_number(row["overall_preference"], "`overall_preference`")
    if preference == 0:
        raise Unusable("tie")
    answers = [row["response1"], row["response2"]]
    return _pair(row, *(answers if preference < 0 else answers[::-1]))


def _prompt_and_answers(row: Fields, kind: RowKind) -> Conversation:
    prompt, given, messages = _prompt(row), row["completion"], _messages(row)
    if messages and messages[-1].role == "assistant" and not isinstance(given, list):
        # A finished conversation needs no answer: the column beside it is a copy, or a short form for grading.
        return _whole(_with_system(row, messages), last_only=kind == "unpaired")
    if _is_empty(given):
        raise Unusable(BLANK_ANSWER)
    if not isinstance(given, list) or any(isinstance(item, dict) for item in given):
        answer = as_turns(given, "assistant", "the answer")
        if prompt[-1:] == answer:
            return _whole(_with_system(row, prompt), last_only=kind == "unpaired")
        if answer and answer[0].role != "assistant":
            return _whole(_continued(row, prompt, answer), last_only=True)
        return Conversation(_with_system(row, prompt), [answer])

    if len(given) > limits.RANKED_ANSWERS:
        raise BrokenRow(f"it ranks {len(given):,} answers, and the limit is {limits.RANKED_ANSWERS}. Keep fewer.")
    if len(given) == 1 and kind == "paired" and "label" not in row:
        raise Unusable("only one answer to rank")
    # PaddleNLP may wrap each answer in a list of its own.
    texts = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in given]
    answers = [as_turns(text, "assistant", f"answer {number}") for number, text in enumerate(texts, 1)]
    if _is_empty(row.get("scores")):
        return Conversation(_with_system(row, prompt), answers)
    scores = decoded(row["scores"], "the scores")
    if not isinstance(scores, list) or len(scores) != len(answers):
        raise BrokenRow(f"it has {len(answers)} answers, so it needs a list of as many scores.")
    ranked = sorted(zip((as_number(score, "a score") for score in scores), answers, strict=True), key=lambda a: -a[0])
    return Conversation(_with_system(row, prompt), [answer for _, answer in ranked], [score for score, _ in ranked])
