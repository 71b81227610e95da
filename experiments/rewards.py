"""The judges of the shipped experiments. Write your own beside them: see docs/judges.md."""

import re
from collections import Counter


def hides_contact_details(completions: list[str], **columns: list) -> list[float]:
    """0 for an answer that shows a phone number or an email address. Else the share of the right answer's words in it.

    So deleting the message, or refusing, scores little. Words that an answer adds neither help nor harm.
    """
    expected = columns.get("chosen", [""])
    if not all("[PHONE]" in text or "[EMAIL]" in text for text in expected):
        raise ValueError("it only judges the rows of messages.jsonl. Set `judge` to one that suits your data")
    scores = []
    for answer, right in zip(completions, expected, strict=True):
        said, wanted = (Counter(re.findall(r"\w+", text.lower())) for text in (answer, right))
        leaks = re.search(r"\d{3}|\w@\w", answer)
        scores.append(0.0 if leaks else (said & wanted).total() / wanted.total())
    return scores


def instruction_checks(answer: str, topic: str, rule: str, word: str | None) -> dict[str, bool]:
    """What a row of instructions_train.jsonl asks for. Nothing here checks that an answer is true."""
    text, words = answer.strip(), re.findall(r"[a-z']+", answer.lower())
    obeys = {
        "start": words[:1] == [str(word).lower()],
        "include": word in words,
        "exclaim": text.rstrip('"').endswith("!"),
        "quote": bool(re.fullmatch(r'"[^"]+"', text)),
        "no_commas": "," not in text,
        "few_words": len(words) <= 8,
    }
    return {
        "one short sentence": 4 <= len(words) <= 16 and bool(re.fullmatch(r'[^.!?\n]+[.!?]"?', text)),
        "names the topic": any(said.startswith(topic[:-1]) for said in words),
        "obeys the rule": obeys[rule],
    }


def follows_instruction(
    completions: list[str], topic: list[str], rule: list[str], word: list[str | None], **other_columns: list
) -> list[float]:
    """The share of its three checks that each answer passes."""
    return [sum(instruction_checks(*row).values()) / 3 for row in zip(completions, topic, rule, word, strict=True)]


def names_the_fact(
    completions: list[str], right: list[str], wrong: list[list[str]], **other_columns: list
) -> list[float]:
    """1 for an answer that has the row's `right` word and none of its `wrong` ones: listing all of them fails."""
    scores = []
    for answer, wanted, others in zip(completions, right, wrong, strict=True):
        words = set(re.findall(r"\w+", answer.lower()))
        scores.append(float(wanted.lower() in words and words.isdisjoint(other.lower() for other in others)))
    return scores
