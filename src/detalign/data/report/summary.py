"""The facts about a trial's data, as JSON and in a few lines."""

import itertools
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from detalign.data.account.counts import SHOWN, RowCounts
from detalign.data.report.sources import account_lines, source_account
from detalign.data.splits.held_out import LEAKED, SourceSplit, column, image_hashes
from detalign.data.tokenize.encoding import Recipe


@dataclass
class DataReport:
    kind: str
    max_length: int | None
    streaming: bool
    """If so, all figures describe the first rows of each source."""
    sources: list[dict[str, Any]]
    rows_read: int
    train: int
    eval: int
    dropped: dict[str, int]
    dropped_rows: dict[str, list[str]]
    repeats: int
    contradictions: int
    shared_prompts: int
    """Training examples with a held-out prompt. They are dropped, unless a dump marks them for training."""
    findings: dict[str, int]
    finding_rows: dict[str, list[str]]
    lengths: dict[str, dict[str, Any]]
    cut: dict[str, int]
    longer_wins: float | None
    """The share of pairs whose chosen answer has more tokens, equal lengths counting half."""
    desirable: int | None
    tokens: dict[str, int]
    """For one epoch of training: those that are trained, and those computed in each layout."""
    warnings: list[str]
    images: dict[str, int] | None = None
    """How many `examples` have any, how many `distinct` ones there are, and the `median` and `most` tokens of one."""

    def as_json(self) -> dict[str, Any]:
        return {"format": 1} | {key: value for key, value in asdict(self).items() if value or key != "images"}

    def image_sentence(self) -> str:
        assert self.images
        return (
            f"{counted(self.images['distinct'], 'different image')} in {counted(self.images['examples'], 'example')}. "
            f"An image takes a median of {self.images['median']:,} tokens, and at most {self.images['most']:,}."
        )

    def summary(self) -> str:
        rows = f"the first {self.rows_read:,} rows of a stream" if self.streaming else counted(self.rows_read, "row")
        lines = [
            f"Data: {rows} gave {counted(self.train, 'example')} to train on and {self.eval:,} held out; "
            f"{sum(self.dropped.values()):,} dropped."
        ]
        lines += counted_lines(self.dropped, self.dropped_rows, "dropped ")
        if self.images:
            lines.append(f"  {self.image_sentence()}")
        if self.cut["prompts"] or self.cut["answers"]:
            lines.append(f"  {self.truncation_sentence()}")
        if self.longer_wins is not None:
            lines.append(f"  The chosen answer is the longer in {self.longer_wins:.0%} of the pairs.")
        lines += counted_lines(self.findings, self.finding_rows, "note, ")
        lines += [f"  {source['name']}: {line}." for source in self.sources for line in account_lines(source)]
        return "\n".join(lines + [f"  Warning: {warning}" for warning in self.warnings])

    def truncation_sentence(self) -> str:
        cut = self.cut
        if not (cut["prompts"] or cut["answers"]):
            return "Nothing is truncated."
        return (
            f"The limits truncated {counted(cut['prompts'], 'prompt')} by {counted(cut['prompt_tokens'], 'token')}, "
            f"and {counted(cut['answers'], 'answer')} by {counted(cut['answer_tokens'], 'token')}."
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counted_lines(counts: dict[str, int], rows: dict[str, list[str]], prefix: str = "") -> list[str]:
    """A line for each reason, with the first row that it applies to."""
    return [f"  {prefix}{count:,}: {why} (first at {rows[why][0]})" for why, count in counts.items()]


def build_report(
    splits: list[SourceSplit],
    recipe: Recipe,
    dropped: RowCounts,
    batch_size: int,
    streaming: bool,
    warnings: list[str],
    judge_reads_columns: bool,
) -> DataReport:
    # Each example once, whatever the weight of its source.
    kept = [SourceSplit(split.stored, split.role, train=_distinct(split)) for split in splits]
    lengths, untruncated = (column(kept, "train", name).astype(np.int64) for name in ("lengths", "untruncated"))
    labels, keys = column(kept, "train", "label"), column(kept, "train", "answer_keys")
    if recipe.kind == "prompts":
        keys[:, 0] = column(kept, "train", "prompt_key")
    paired = recipe.kind == "paired"

    findings = RowCounts()
    for split in splits:
        findings.merge(split.stored.notes)
    # The odd factor makes the order of the two answers count.
    forward, backward = (keys[:, a] * np.uint64(0x9E3779B97F4A7C15) + keys[:, 1 - a] for a in (0, 1))
    if recipe.kind == "unpaired":
        forward, backward = keys[:, 0] + (labels == 1), keys[:, 0] + (labels != 1)
    repeated = np.ones(len(keys), bool)
    repeated[np.unique(forward, return_index=True)[1]] = False
    contradicted = np.isin(forward, backward) & (recipe.kind in ("paired", "unpaired"))
    opposite = "another pair ranks the same answers the other way" if paired else "the same answer has both labels"
    for what, found in (("repeats an earlier example, and is kept", repeated), (opposite, contradicted)):
        findings.add(what, _locations(kept, found), int(found.sum()))
    shared = np.isin(column(splits, "train", "prompt_key"), column(splits, "eval", "prompt_key"))
    findings.add(
        "marked for training, though its prompt is held out too", _locations(splits, shared), int(shared.sum())
    )
    if held_out_images := set().union(*image_hashes(splits, "eval")):
        shared = np.array([not held_out_images.isdisjoint(own) for own in image_hashes(splits, "train")], bool)
        findings.add("trained on, though its image is held out too", _locations(splits, shared), int(shared.sum()))

    lost = np.maximum(untruncated - lengths, 0)  # in SFT, a later turn may become the prompt
    sides = {"prompt": 0, "chosen": 1, "rejected": 2} if paired else {"prompt": 0, "answer": 1}
    sides = {"prompt": 0} if recipe.kind == "prompts" else sides
    return DataReport(
        kind=recipe.kind,
        max_length=recipe.limits.total,
        streaming=streaming,
        sources=[source_account(split, judge_reads_columns) for split in splits],
        rows_read=sum(split.stored.rows_read for split in splits),
        train=sum(len(split.train) for split in splits),
        eval=sum(len(split.eval) for split in splits),
        dropped=dropped.counts,
        dropped_rows=dropped.rows,
        repeats=int(repeated.sum()),
        contradictions=int(contradicted.sum()),
        shared_prompts=dropped.counts.get(LEAKED, 0) + int(shared.sum()),
        findings=findings.counts,
        finding_rows=findings.rows,
        lengths={name: _histogram(untruncated[:, side]) for name, side in sides.items()},
        cut={
            "prompts": int(np.count_nonzero(lost[:, 0])),
            "prompt_tokens": int(lost[:, 0].sum()),
            "answers": int(np.count_nonzero(lost[:, 1:])),
            "answer_tokens": int(lost[:, 1:].sum()),
        },
        longer_wins=float(np.sign(lengths[:, 1] - lengths[:, 2]).mean() + 1) / 2 if paired else None,
        desirable=int((labels == 1).sum()) if recipe.kind == "unpaired" else None,
        tokens=_tokens(splits, batch_size),
        warnings=warnings,
        images=_images(kept),
    )


def _images(splits: list[SourceSplit]) -> dict[str, int] | None:
    records = np.concatenate([split.stored.images.records for split in splits])
    records = records[records["count"] > 0]
    if not len(records):
        return None
    tokens = records["count"][np.unique(records["sha256"], return_index=True)[1]]
    examples = int(np.count_nonzero(column(splits, "train", "images")))
    return {"examples": examples, "distinct": len(tokens), "median": int(np.median(tokens)), "most": int(tokens.max())}


def _distinct(split: SourceSplit) -> Any:
    kept = np.zeros(len(split.stored), bool)
    kept[split.train] = kept[split.eval] = True
    return np.flatnonzero(kept)


def _locations(splits: list[SourceSplit], found: Any) -> list[str]:
    ends = np.cumsum([len(split.train) for split in splits])
    each = (split.locations(split.train[mine]) for split, mine in zip(splits, np.split(found, ends), strict=False))
    return list(itertools.islice(itertools.chain.from_iterable(each), SHOWN))


def _histogram(lengths: Any) -> dict[str, Any]:
    """`counts[i]` have more tokens than `edges[i - 1]`, and at most `edges[i]`."""
    powers = np.ceil(np.log2(np.maximum(lengths, 8))).astype(np.int64)
    return {
        "median": int(np.median(lengths)),
        "p95": int(np.percentile(lengths, 95)),
        "max": int(lengths.max()),
        "edges": [2**power for power in range(powers.min(), powers.max() + 1)],
        "counts": np.bincount(powers - powers.min()).tolist(),
    }


def _tokens(splits: list[SourceSplit], batch_size: int) -> dict[str, int]:
    lengths = column(splits, "train", "lengths").astype(np.int64)
    sequences = 2 if lengths[:, 2].any() else 1
    widths = np.random.default_rng(0).permutation(lengths[:, 0] + lengths[:, 1:].max(axis=1))
    starts = np.arange(0, len(widths), batch_size)
    padded = sequences * np.maximum.reduceat(widths, starts) @ np.diff([*starts, len(widths)])
    trained = column(splits, "train", "trained").sum(dtype=np.int64)
    return {"trained": int(trained), "packed": int(lengths.sum()), "padded": int(padded), "batch_size": batch_size}
