"""The spellings of Determined's llm-finetuning examples, translated as the hyperparameters are read.

Nothing else in the source knows them. A translation gets its key's value, and the rest of that key's section to change.
"""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from detalign.config.base import typed

Values = dict[str, Any]


def _rename(theirs: str, ours: str, value: Any, section: Values) -> None:
    if section.get(ours):
        raise ValueError(f"`{theirs}` is another name for `{ours}`. Keep one of them.")
    section[ours] = value


def _dataset(path: Any, section: Values) -> None:
    if not path:
        return
    subsets = typed("dataset_subsets", section.pop("dataset_subsets", None) or [{}], list[Values])
    others = section.get("datasets") or []
    listed = others if isinstance(others, list) else [others]
    section["datasets"] = listed + [subset | {"path": path} for subset in subsets]


def _subsets_without_dataset(subsets: Any, section: Values) -> None:
    if subsets:
        raise ValueError("`dataset_subsets` needs `dataset`, the Hub id that has those subsets.")


def _data_collator(given: Any, section: Values) -> None:
    """Its `response_template` is not needed: the chat template tells which tokens are the assistant's."""
    if unknown := typed("data_collator", given, Values).keys() - {"on_completions_only", "response_template"}:
        raise ValueError(f"`data_collator` has no `{min(unknown)}`. Write `train_on: assistant` or `all` in its place.")
    only_answers = typed("data_collator.on_completions_only", given.get("on_completions_only"), bool | None)
    if only_answers is None:
        return
    if only_answers == (section.setdefault("train_on", "assistant" if only_answers else "all") == "all"):
        raise ValueError("`train_on` contradicts `data_collator.on_completions_only`. Keep one of them.")


def _warmup_ratio(given: Any, section: Values) -> None:
    share = typed("warmup_ratio", given, Annotated[float, Field(ge=0, le=1)])
    # transformers reads a warm-up below 1 as a share of the run, and 1 as one step.
    _rename("warmup_ratio", "warmup_steps", min(share, 1 - 1e-9), section)


# Each has our name for it, or its translation. They apply in this order.
SPELLINGS: dict[str, str | Callable[[Any, Values], None]] = {
    "model": "model_name",
    "max_seq_length": "max_length",
    "dataset": _dataset,
    "dataset_subsets": _subsets_without_dataset,
    "data_collator": _data_collator,
    "training_args.evaluation_strategy": "eval_strategy",
    "training_args.warmup_ratio": _warmup_ratio,
    "training_args.overwrite_output_dir": lambda *_: None,  # output_dir is scratch space, and always starts empty
}


def translate(hyperparameters: Values, has_train_on: bool = True) -> Values:
    """A copy in our own names. Raises ValueError where a spelling contradicts one of those."""
    top = dict(hyperparameters)
    sections = {"": top}
    if isinstance(top.get("training_args"), dict):
        top["training_args"] = sections["training_args"] = dict(top["training_args"])
    for spelling, translation in SPELLINGS.items():
        place, _, theirs = spelling.rpartition(".")
        if (value := sections.get(place, {}).pop(theirs, None)) is None:
            continue
        if isinstance(translation, str):
            _rename(theirs, translation, value, sections[place])
        else:
            translation(value, sections[place])
    if "train_on" in top.keys() - hyperparameters.keys() and not has_train_on:
        raise ValueError("`data_collator` chooses the turns that SFT trains. Here only answers train, so remove it.")
    return top
