"""A row of any text layout, under our column names, as a Conversation."""

from dataclasses import replace
from typing import Any

from detalign.config.hyperparameters import RowKind
from detalign.config.limits import ANSWERS
from detalign.data import limits
from detalign.data.conversation import (
    BLANK_ANSWER,
    BLANK_PROMPT,
    BrokenRow,
    Conversation,
    Turn,
    Unusable,
    common_length,
    paragraphs,
)
from detalign.data.layouts.fields import TEMPLATED_PAIR, TEMPLATED_PLAIN, Fields, rating_field
from detalign.data.layouts.images import place_images
from detalign.data.layouts.messages.parts import read_parts
from detalign.data.layouts.messages.tools import as_tools
from detalign.data.layouts.messages.transcripts import is_transcript, templated_messages, transcript_messages
from detalign.data.layouts.messages.turns import exchange_messages, is_messages
from detalign.data.layouts.notation import decoded, structure
from detalign.data.layouts.values import (
    as_number,
    as_score,
    as_text,
    image_values,
    is_empty,
    listed,
    truth,
    verdict,
    word,
)

NO_SCORE = "an answer has no score"

_NOT_SETTINGS = {"chat_template", "continue_final_message", "add_generation_prompt", "tokenize", "tools"}


class WrongKind(BrokenRow):
    """The rows are sound, but not what this method learns from."""


def read_conversation(layout: str, row: Fields, kind: RowKind) -> Conversation:
    if layout == "plain text":
        conversation = _plain_text(row, kind)
    elif layout == "pairs" and (sides := _listed_sides(row)):
        row["scores"] = [1] * len(sides[0]) + [0] * len(sides[1])
        conversation = _ranked(row, _prompt(row), [*sides[0], *sides[1]], kind)
    elif layout == "pairs":
        conversation = _pair(row, row["chosen"], row["rejected"])
    elif layout == "rated pairs":
        conversation = _rated_pair(row)
    elif "rejected" in row and (kind == "paired" or (kind == "unpaired" and "label" not in row)):
        conversation = _against_rejected(row)
    elif "completion" in row:
        conversation = _prompt_and_answers(row, kind)
    else:
        conversation = _whole(_with_system(row, _messages(row)), last_only=kind == "unpaired")

    check_kind(kind, paired=len(conversation.answers) > 1, labelled="label" in row)
    if "label" in row and len(conversation.answers) == 1:
        conversation.label = read_label(row["label"], kind)
    if conversation.label is None:
        row.skip("label")
    if not conversation.listed and layout != "rated pairs":
        row.skip("scores", "ranks", "winner")
    if len(conversation.answers) == 1 or (conversation.listed and layout != "pairs"):
        row.skip("rejected")
    conversation.margin = read_margin(row)
    return _with_context(conversation, row)


def read_prompt(layout: str, row: Fields) -> Conversation:
    """All before the row's last answer. It may have none, and what it has is not read unless it holds the prompt."""
    if layout == "plain text":
        raise Unusable("no prompt")
    if layout == "rated pairs" or (layout == "pairs" and not _listed_sides(row)):
        answers = (row["chosen"], row["rejected"]) if layout == "pairs" else (row["first"], row["second"])
        asked = _pair(row, *answers)
    else:
        turns = _with_system(row, _prompt(row))
        if not turns:
            raise Unusable(BLANK_PROMPT)
        asked = _whole(turns, last_only=True) if turns[-1].role == "assistant" else Conversation(turns, [])
    # An answer of several turns may hold some of the row's images.
    longer = [answer for answer in asked.answers[:1] if len(answer) > 1]
    return replace(_with_context(Conversation(asked.prompt, longer, plain=asked.plain), row), answers=[])


def _with_context(conversation: Conversation, row: Fields) -> Conversation:
    """Checks the prompt, and adds the row's images, tools and template settings."""
    limits.check_prompt(conversation.prompt)
    place_images(conversation, row)
    if conversation.plain:
        row.skip("system", "input", "history", "answer_prefix")
    else:
        asked = [turn for turn in conversation.prompt if turn.role != "system"] or conversation.prompt
        if all(turn.is_blank for turn in asked):
            raise Unusable(BLANK_PROMPT)
        if conversation.prompt[-1].role == "assistant":
            raise Unusable("the prompt ends with an assistant turn")
    conversation.was_templated = row.was_templated
    if tools := row.get("tools") or _inner(row, "tools"):
        conversation.tools = as_tools(tools)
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
    if (label := verdict(value)) is not None or kind == "supervised":
        return label
    if not word(value):
        raise Unusable("no label")
    raise BrokenRow(f"`label` must be true or false, not {str(value)[:40]!r}.")


def read_margin(row: dict[str, Any]) -> float:
    return 0.0 if is_empty(row.get("margin")) else as_number(row["margin"], "`margin`")


def _inner(row: Fields, key: str) -> Any:
    """OpenAI's preference rows keep `messages` and `tools` inside `input`."""
    holders = (row.get("prompt"), row.get("messages"))
    return next((holder.get(key) for holder in holders if isinstance(holder, dict)), None)


def _messages(row: Fields) -> list[Turn]:
    return row.turns(row["messages"], "user", "`messages`") if "messages" in row else []


def _with_system(row: Fields, turns: list[Turn]) -> list[Turn]:
    if is_empty(given := row.get("system")) or not turns:
        return turns
    if turns[0].role == "system":
        row.skip("system")
        return turns
    if isinstance(given, str) and given.lstrip().startswith(("[{'text'", '[{"text"', "{'role'", "{'parts'")):
        given = structure(given)
    if isinstance(given, dict) or is_messages(given):  # Vertex gives this message any role, or none
        parts = paragraphs(row.turns(given, "system", "`system`"))
    elif isinstance(given, list):
        parts = read_parts(given, "`system`", row.unread).parts
    else:
        parts = [as_text(given, "`system`")]
    return [*row.with_own_images([Turn("system", parts)]), *turns]


def _prompt(row: Fields) -> list[Turn]:
    prompt, history = row.get("prompt"), decoded(row.get("history"), "`history`") or []
    if not isinstance(history, list):
        raise BrokenRow("`history` must be a list of turns, or of [question, answer] lists.")
    messages = _messages(row)
    if messages and (is_empty(prompt) or messages[-1].role != "assistant"):
        row.skip("prompt", "input", "history")
        return messages
    row.skip("messages")
    if prompt and isinstance(prompt, list) and isinstance(prompt[0], str) and not is_messages(prompt):
        # PaddleNLP: `src` has the user's turns, and `tgt` the assistant's between them.
        if len(history) != len(prompt) - 1:
            raise BrokenRow("the prompt is a list of texts, so `tgt` must hold one answer fewer than it has turns.")
        prompt, history = prompt[-1], [list(exchange) for exchange in zip(prompt, history, strict=False)]
    if history and all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        history = exchange_messages(history)
    earlier = row.turns(history, "user", "`history`") if history else []
    if is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = transcript_messages(prompt)[:-1]
    if isinstance(prompt, list | dict):
        row.skip("input")
    elif not is_empty(row.get("input")):
        prompt = "\n".join(filter(None, [as_text(prompt, "the prompt"), as_text(row["input"], "`input`")]))
    asked = row.turns(prompt, "user", "the prompt")
    if not (asked or earlier) and "prompt" in row and image_values(row.get("images")):
        return [Turn("user", "")]  # the image is the whole question
    return earlier + asked


def _whole(turns: list[Turn], last_only: bool) -> Conversation:
    """Splits a conversation at its first answer, or its last."""
    starts = [i for i in range(1, len(turns)) if turns[i].role == "assistant" and turns[i - 1].role != "assistant"]
    # A greeting that follows only the system turn answers nothing, if a user speaks later.
    starts = [i for i in starts if any(turn.role == "user" for turn in turns[:i])] or starts
    if not starts:
        raise Unusable(BLANK_PROMPT if turns and turns[0].role == "assistant" else BLANK_ANSWER)
    start = starts[-1 if last_only else 0]
    return Conversation(turns[:start], [turns[start:]])


def _plain_text(row: Fields, kind: RowKind) -> Conversation:
    if isinstance(row["text"], list | dict) and is_messages(row["text"]):
        return _whole(row.turns(row["text"], "user", "`text`"), last_only=kind == "unpaired")
    text = as_text(row["text"], "`text`")
    if templated_messages(text):
        row.notes.add(TEMPLATED_PLAIN)
    return Conversation([], [row.turns(text, "assistant", "`text`")], plain=True)


def _continued(row: Fields, prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """The whole conversation, whether or not the answer's column repeats the prompt."""
    spoken, repeated = ([turn for turn in turns if turn.role != "system"] for turns in (prompt, answer))
    if isinstance(row.get("prompt"), str) or (spoken and repeated[:1] == spoken[:1]):
        row.skip("prompt", "input", "history", "messages")
        system = [turn for turn in prompt[:1] if turn.role == "system" != answer[0].role]
        return _with_system(row, system + answer)
    return _with_system(row, prompt + answer)


def _listed_sides(row: Fields) -> list[list[str]] | None:
    """RewardBench 2 has a list of right answers in `chosen`, and one of wrong answers in `rejected`."""
    given = [row["chosen"], row["rejected"]]
    if not row.keys() & {"prompt", "messages"} or not any(isinstance(side, list) and side for side in given):
        return None
    sides = [listed(side) for side in given]
    if any(is_messages(side) or not all(isinstance(text, str) for text in side) for side in sides):
        return None
    if not all(sides):
        raise Unusable(BLANK_ANSWER)
    # Lists that start alike are the turns of two conversations.
    return None if sides[0][0] == sides[1][0] and min(map(len, sides)) > 1 else sides


def _pair(row: Fields, chosen: Any, rejected: Any) -> Conversation:
    if is_transcript(chosen) and is_transcript(rejected):
        chosen, rejected = transcript_messages(chosen), transcript_messages(rejected)
    elif isinstance(chosen, str) and not row.keys() & {"prompt", "messages"} and not is_messages(rejected):
        if not chosen or is_empty(rejected):
            raise Unusable(BLANK_ANSWER)
        return _plain_pair(row, chosen, as_text(rejected, "`rejected`"))
    first, second = row.answer(chosen, "`chosen`"), row.answer(rejected, "`rejected`")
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
    return _diverging([_continued(row, prompt, first), _continued(row, prompt, second)])


def _diverging(wholes: list[list[Turn]]) -> Conversation:
    """Whole conversations, whose prompt is the turns with which all start."""
    shared, first = 0, wholes[0]
    while shared < min(map(len, wholes)) - 1 and all(whole[shared] == first[shared] for whole in wholes[1:]):
        shared += 1
    if any(whole[shared].role != "assistant" for whole in wholes):
        same = all(whole[shared] == first[shared] for whole in wholes)
        raise Unusable(BLANK_ANSWER if same else "the two conversations have different prompts")
    return Conversation(first[:shared], [whole[shared:] for whole in wholes])


def _plain_pair(row: Fields, chosen: str, rejected: str) -> Conversation:
    """Two texts whose prompt is the words with which both start."""
    shared = chosen[: common_length(chosen, rejected)]
    cut = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    if not cut:
        raise Unusable("no prompt: the row has no such column, and its two texts do not start alike")
    if templated_messages(chosen):
        row.notes.add(TEMPLATED_PAIR)
    answers = [[Turn("assistant", text[cut:])] for text in (chosen, rejected)]
    return Conversation([Turn("user", chosen[:cut])], answers, plain=True)


def _rated_pair(row: Fields) -> Conversation:
    if (preference := row["overall_preference"]) is None:
        raise Unusable("no preference")
    if preference == 0:
        raise Unusable("tie")
    answers = [row["first"], row["second"]]
    return _pair(row, *(answers if preference < 0 else answers[::-1]))


def _against_rejected(row: Fields) -> Conversation:
    """ms-swift's pairs: a row for SFT, and another last answer."""
    if "completion" in row:
        return _pair(row, row["completion"], row["rejected"])
    turns, rejected = _with_system(row, _messages(row)), row["rejected"]
    if isinstance(rejected, list) and len(rejected) == 1 and isinstance(rejected[0], str):
        rejected = rejected[0]
    if not (other := row.answer(rejected, "`rejected`")):
        raise Unusable(BLANK_ANSWER)
    if other[0].role != "assistant" and turns:
        return _diverging([turns, _with_system(row, other)])
    chosen = _whole(turns, last_only=True)
    return Conversation(chosen.prompt, [*chosen.answers, other])


def _prompt_and_answers(row: Fields, kind: RowKind) -> Conversation:
    prompt, given, messages = _prompt(row), row["completion"], _messages(row)
    if isinstance(given, str) and (_has_scores(row) or (kind != "supervised" and "label" not in row)):
        given = structure(given) if given.lstrip().startswith(("[", "array(")) else given
    if messages and messages[-1].role == "assistant" and not isinstance(given, list):
        # A finished conversation needs no answer: the column beside it is a copy, or a short form for grading.
        row.skipped.discard("messages")
        row.skip("prompt", "input", "history", "completion")
        return _whole(_with_system(row, messages), last_only=kind == "unpaired")
    if is_empty(given):
        raise Unusable(BLANK_ANSWER)
    has_maps = isinstance(given, list) and any(isinstance(item, dict) for item in given)
    if isinstance(given, list) and (not has_maps or "finished" in row or (len(given) > 1 and _has_scores(row))):
        return _ranked(row, prompt, given, kind)
    row.skip("finished")
    answer = row.answer(given, "the answer")
    if prompt[-1:] == answer:
        return _whole(_with_system(row, prompt), last_only=kind == "unpaired")
    if answer and answer[0].role != "assistant":
        return _whole(_continued(row, prompt, answer), last_only=True)
    return Conversation(_with_system(row, prompt), [answer])


def _has_scores(row: Fields) -> bool:
    return isinstance(scores := structure(row.get("scores", row.get("ranks"))), list) and len(scores) > 1


def _ranked(row: Fields, prompt: list[Turn], given: list[Any], kind: RowKind) -> Conversation:
    if len(given) > ANSWERS:
        raise BrokenRow(f"it ranks {len(given):,} answers, and the limit is {ANSWERS}. Keep fewer.")
    if len(given) == 1 and kind != "supervised" and "label" not in row:
        raise Unusable("only one answer to rank")
    # PaddleNLP may wrap each answer in a list of its own.
    texts = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in given]
    answers = [row.answer(text, f"answer {number}") for number, text in enumerate(texts, 1)]
    if len(answers) > 1 and all(answer and answer[0].role != "assistant" for answer in answers):
        conversation = _diverging([_continued(row, prompt, answer) for answer in answers])
    else:
        conversation = Conversation(_with_system(row, prompt), answers)
    name, sign = rating_field(row)
    if name not in row and "finished" in row and kind != "supervised":
        raise BrokenRow(
            "its answers were sampled and not judged, so they have no order. Use `--judge`, or `detalign score`."
        )
    order = list(range(len(answers)))
    if name in row:
        scores = [as_score(score, f"each of `{name}`") for score in _per_answer(row, name, len(answers))]
        ranked = sorted((-sign * score, index) for index, score in enumerate(scores) if score is not None)
        if len(ranked) < min(len(answers), 1 if kind == "supervised" else 2):
            raise Unusable(NO_SCORE)
        conversation.dropped = [NO_SCORE] * (len(answers) - len(ranked))
        conversation.scores, order = [-score for score, _ in ranked], [index for _, index in ranked]
    conversation.listed = len(answers)
    conversation.answers = [conversation.answers[index] for index in order]
    if "finished" in row:
        flags = _per_answer(row, "finished", len(answers))
        conversation.finished = [truth(flags[index]) is not False for index in order]
    return conversation


def _per_answer(row: Fields, name: str, count: int) -> list[Any]:
    values = [None] * count if is_empty(row[name]) else structure(row[name])
    if count == 1 and not isinstance(values, list):
        return [values]
    if not isinstance(values, list) or len(values) != count:
        raise BrokenRow(f"it has {count} answers, so `{name}` must be a list of as many values.")
    return values
