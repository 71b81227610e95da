"""report.html: one file that needs no network."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from detalign.common.secrets import redact
from detalign.common.terminal import printable
from detalign.config.answer_metrics import PART_SCORE
from detalign.config.search_space import flatten, show_value
from detalign.reports import figures
from detalign.reports.judged import answers_to_show
from detalign.reports.results import Results
from detalign.reports.rollouts import by_step
from detalign.reports.verdict import verdict_of
from detalign.reports.words import show_metric
from detalign.runtime.storage.formats import command_of_page
from detalign.runtime.storage.output import OutputFile, Reads, file_output

_COLUMNS = (
    *("eval_win_rate", "eval_lc_win_rate", "eval_score", "eval_kl", "eval_answer_tokens"),
    *("eval_accuracy", "eval_balanced_accuracy", "eval_logp_accuracy", "eval_loss", "eval_rewards/margins"),
    *("eval_reverse_kl", "eval_forward_kl", "eval_tool_calls", "eval_tool_failures"),
)
_HEAD = 1000


def _plain(value: Any) -> Any:
    """Every string on its way into the page, before it is escaped."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def metric_columns(results: Results) -> list[str]:
    parts = (name for trial in results.trials for name in trial.metrics if name.startswith(PART_SCORE))
    names = dict.fromkeys((results.experiment.searcher.metric, *_COLUMNS, *parts))
    return [name for name in names if any(trial.value(name) is not None for trial in results.trials)]


def write(output: OutputFile, template: str, **values: Any) -> None:
    """To a page that `page_output` holds."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detalign.reports", "templates"), autoescape=True, finalize=_plain
    )
    environment.filters |= {"value": show_value, "flat": flatten, "count": "{:,}".format}
    environment.filters |= {"answers_to_show": answers_to_show, "by_step": by_step}
    command = "eval" if template.startswith("eval") else "report"
    page = environment.get_template(template).render(**values, written_by=command, plotly=Markup(get_plotlyjs()))
    output.draft.write_bytes(page.encode())


def write_page(results: Results, path: Path, reads: Reads = (), overwrite: bool = False) -> None:
    trials = results.best_first
    featured = results.best or next((trial for trial in trials if trial.artifacts.data), None)
    with page_output(path, "report", reads, overwrite) as output:
        write(
            output,
            "report.html",
            results=results,
            experiment=results.experiment,
            verdict=verdict_of(results),
            trials=trials,
            columns=metric_columns(results),
            show_metric=show_metric,
            colours=figures.trial_colours(results),
            curves=list(figures.curves(results)),
            against=list(figures.against_hyperparameters(results)),
            featured=featured,
            lengths=list(figures.lengths(featured.artifacts.data)) if featured else [],
            settings=redact(featured.artifacts.trial.get("settings") or featured.hparams) if featured else {},
            frontier=figures.win_rate_against_kl(figures.trial_points(results)),
        )


def page_output(
    path: Path, command: str, reads: Reads = (), overwrite: bool = False
) -> AbstractContextManager[OutputFile]:
    """Holds a page for `report` or `eval`. Each replaces only pages of its own."""

    def is_own(file: Path) -> bool:
        with file.open("rb") as opened:
            return command_of_page(opened.read(_HEAD).decode(errors="replace")) == command

    return file_output(path, command, reads, overwrite, is_own=is_own)
