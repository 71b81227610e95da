"""The data report as a person reads it. Users' text goes in as `Text`, so no markup in it is obeyed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.text import Text

from detalign.common.terminal import results, visible
from detalign.data.images.ids import images_of, readable
from detalign.data.images.image import Image
from detalign.data.report.sources import account_lines
from detalign.data.report.summary import DataReport, counted
from detalign.methods.records import Example

_BAR = 30
_ROWS_SHOWN = 5
_LONGEST_PIECE = 600
_THUMBNAIL = 32


def _marks() -> tuple[str, str, str]:
    """The bar of a histogram, and what stands around trained tokens."""
    return ("█", "⟦", "⟧") if results.encoding.startswith("utf") else ("#", "[[", "]]")


def _line(text: str, style: str = "") -> Text:
    return Text(visible(text), style)


def _heading(text: str) -> Text:
    return Text(f"\n{text}", "bold")


def show_report(report: DataReport) -> Iterator[Text]:
    yield Text("Sources", "bold")
    for source in report.sources:
        weight = f", weight {source['weight']:g}" if source["weight"] != 1 else ""
        yield _line(f"  {source['name']}", "cyan")
        columns = [theirs if ours == theirs else f"{theirs} as {ours}" for ours, theirs in source["columns"].items()]
        yield _line(f"    layout: {source['layout']} ({', '.join(columns)})")
        yield from (_line(f"    {line}") for line in account_lines(source))
        yield _line(
            f"    {counted(source['rows_read'], 'row')}: {source['train']:,} to train on, "
            f"{source['eval']:,} held out{weight}"
        )
    if report.streaming:
        yield _line("  The data is streamed, so this report covers only the first rows of each source.")

    yield _heading("Rows")
    yield _line(
        f"  {report.rows_read:,} read; {counted(report.train, 'example')} to train on, {report.eval:,} held out, "
        f"{sum(report.dropped.values()):,} dropped"
    )
    yield from _counts(report.dropped, report.dropped_rows, "dropped: ", "red")
    yield _line(
        f"  Repeats: {report.repeats:,}. Contradictions: {report.contradictions:,}. "
        f"Training prompts shared with the held-out set: {report.shared_prompts:,}."
    )
    yield from _counts(report.findings, report.finding_rows, "", "yellow")
    if report.longer_wins is not None:
        best = max(report.longer_wins, 1 - report.longer_wins)
        yield _line(f"  The longer answer wins {report.longer_wins:.0%} of the pairs; length alone scores {best:.0%}.")
    if report.images:
        yield _line(f"  {report.image_sentence()}")
    if report.desirable is not None:
        yield _line(f"  Labelled desirable: {report.desirable:,}.")

    limit = f", before the limits (max_length {report.max_length:,})" if report.max_length else ""
    yield _heading(f"Lengths in tokens{limit}")
    for side, lengths in report.lengths.items():
        yield from _histogram(side, lengths)
    yield _line(f"  {report.truncation_sentence()}")

    tokens = report.tokens
    yield _heading("Tokens in one epoch")
    yield _line(
        f"  {tokens['packed']:,} of prompts. The answers are sampled during training."
        if report.kind == "prompts"
        else f"  {tokens['trained']:,} are trained. Packed, at most {tokens['packed']:,} are computed; padded in "
        f"batches of {tokens['batch_size']}, {tokens['padded']:,}. "
        f"Packing saves {1 - tokens['packed'] / tokens['padded']:.0%}."
    )
    for warning in report.warnings:
        yield _line(f"\nWarning: {warning}", "yellow")


def _counts(counts: dict[str, int], rows: dict[str, list[str]], prefix: str, style: str) -> Iterator[Text]:
    for what, count in counts.items():
        yield _line(f"  {count:>7,}  {prefix}{what}", style)
        for location in rows[what][:_ROWS_SHOWN]:
            yield _line(f"           {location}", "dim")
        if len(rows[what]) > _ROWS_SHOWN:
            yield _line("           ... (--json lists more)", "dim")


def _histogram(side: str, lengths: dict[str, Any]) -> Iterator[Text]:
    yield _line(f"  {side}: median {lengths['median']:,}, 95% within {lengths['p95']:,}, longest {lengths['max']:,}")
    for edge, count in zip(lengths["edges"], lengths["counts"], strict=True):
        bar = _marks()[0] * -(-_BAR * count // max(lengths["counts"]))
        yield Text.assemble(f"    up to {edge:>7,} ", (bar, "cyan"), f" {count:,}")


def show_examples(examples: Sequence[Example], tokenizer: Any, reward: bool) -> Iterator[Text]:
    what = "The scored answer is" if reward else "Trained tokens are"
    yield _heading(f"Examples as the model sees them. {what} in colour, between {' and '.join(_marks()[1:])}.")
    for example in examples:
        label = {None: "", True: ", desirable", False: ", undesirable"}[example.label]
        yield _line(f"\n{example.origin}{label}", "cyan")
        for image in images_of(example):
            yield from _thumbnail(image.image)
        text = _line(_shortened(readable(example.prompt, tokenizer)), "dim")
        for name, answer in zip(("chosen", "rejected"), example.answers, strict=False):
            if len(example.answers) == 2:
                text = Text.assemble(text, "\n", (f"{name}: ", "bold"))
            colour = "red" if name == "rejected" or example.label is False else "green"
            edges = [0, *np.flatnonzero(np.diff(answer.weights)) + 1, len(answer.ids)]
            for start, end in itertools.pairwise(edges):
                weight, said = answer.weights[start], visible(_shortened(readable(answer.ids[start:end], tokenizer)))
                marked = said.join(_marks()[1:]) + (f"(weight {weight:g})" if weight != 1 else "")
                text = Text.assemble(text, (marked, colour) if weight else (said, "dim"))
        yield text


def _thumbnail(image: Image) -> Iterator[Text]:
    """In a terminal with colours, each character draws two pixels, one above the other."""
    width, height = image.decode().size
    yield _line(f"Shown: {image.name}, {width:,} by {height:,} pixels", "dim")
    if results.color_system and results.encoding.startswith("utf"):
        colours = [[f"rgb({r},{g},{b})" for r, g, b in row] for row in np.asarray(image.decode(_THUMBNAIL)).tolist()]
        for above, below in zip(colours[::2], colours[1::2], strict=False):
            yield Text.assemble(*(("▀", f"{upper} on {lower}") for upper, lower in zip(above, below, strict=True)))


def _shortened(text: str) -> str:
    half = _LONGEST_PIECE // 2
    if len(text) <= _LONGEST_PIECE + 50:
        return text
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
