"""`detalign data`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from detalign.cli.options import ExperimentFile, Overrides
from detalign.terminal import notice, results


def data(
    file: ExperimentFile,
    config: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    dump: Annotated[Path | None, typer.Option(metavar="OUT.jsonl", help="Write every example's token ids.")] = None,
    examples: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 2,
    device_memory: Annotated[
        float | None, typer.Option(min=0.001, metavar="GB", help="Say whether training fits a device of this size.")
    ] = None,
) -> None:
    """Report on the data as the model will see it. Loads no weights."""
    from detalign.config.experiment import load_experiment

    experiment = load_experiment(file, config or ())
    hp = experiment.first_trial()  # a mistake in the file shows before the slow imports

    from detalign.data.prepare import model_limit, prepare
    from detalign.data.report.display import show_examples, show_report
    from detalign.data.report.dump import write_dump
    from detalign.data.split import examples_of
    from detalign.data.tokenize.tokenizer import load_tokenizer
    from detalign.fit.report import estimate_fit
    from detalign.models.load import load_config
    from detalign.sources import resolve

    source = resolve(hp.model, hp.cache, hp.model_kwargs.revision, need_weights=False)
    tokenizer = load_tokenizer(hp, source)
    model_config = load_config(source, hp.model_kwargs)
    prepared = prepare(hp, tokenizer, model_limit(model_config))
    if dump:
        write_dump(dump, prepared.shares, hp.row_kind)
        part = " of the stream's first rows" if hp.streaming else ""
        notice(f"Wrote {prepared.report.train + prepared.report.eval:,} examples{part} to {dump}.")
    grows = len(tokenizer) > model_config.get_text_config().vocab_size
    length, adapter = prepared.report.max_length, bool(source.adapter)
    fit = estimate_fit(hp, model_config, experiment.slots, prepared.train, length, device_memory, adapter, grows)
    if as_json:
        print(json.dumps(prepared.report.as_json() | {"fit": fit.as_json()}, indent=2))
        return
    for line in show_report(prepared.report):
        results.print(line)
    train = examples_of(prepared.shares, "train")
    count = min(examples, len(train))
    if shown := [train[index * len(train) // count] for index in range(count)]:
        for line in show_examples(shown, tokenizer, reward=hp.method == "rm"):
            results.print(line)
    results.print(f"\n{fit.summary()}")
