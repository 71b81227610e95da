"""`detalign eval`: any models against a baseline, on any file. One model is in memory at a time."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.terminal import notice, progress_bar, warn
from detalign.config.generation import SCORING_TOKENS, Sampling
from detalign.config.judge import JudgeSettings
from detalign.config.sections import Source
from detalign.config.tools import ToolSettings
from detalign.config.user_code import running_files_once
from detalign.data.images.processor import processor_of, set_processor
from detalign.data.prompts import Asked, Prompt, SkippedRow, independent_keys, read_prompts
from detalign.data.read.locate import locate
from detalign.data.scoring import pairs_at
from detalign.evaluation.answers import (
    Questions,
    baseline_answers,
    compare,
    expects_tool_use,
    judge_notes,
    judged_answer,
    model_answers,
)
from detalign.evaluation.comparison import answer_estimates
from detalign.evaluation.conditions import Accuracy, Conditions, left_out_sentence
from detalign.evaluation.intervals import Estimate
from detalign.evaluation.judge_checks import JudgeHistory, UnseenPrompts, agreement
from detalign.evaluation.lineage import lineage_of
from detalign.evaluation.results import EvalResults, ModelResult
from detalign.evaluation.tasks import TaskResults, TaskSuite
from detalign.generation.generate import encoder_of
from detalign.generation.judges import open_judge
from detalign.generation.judges.base import Judgement
from detalign.generation.tools.agent import Agent
from detalign.generation.tools.toolbox import Toolbox
from detalign.methods import method_named
from detalign.methods.records import Example
from detalign.models.loading.inference import InferenceModel, shared_batch_tokens
from detalign.models.loading.opening import Opened, open_model
from detalign.models.scoring import ExampleScores, score_in_chunks
from detalign.runtime import sources
from detalign.runtime.storage.checkpoint.manifest import read_manifest

_NOT_COMPARABLE = "Its tokenizer, template or context is not the baseline's, so it has no KL and no pair accuracy."


@dataclasses.dataclass(frozen=True)
class EvalRequest:
    names: Sequence[str]
    data: Source | None
    baseline: str | None
    judge: JudgeSettings | None
    sampling: Sampling
    most_prompts: int
    cache: Path
    trust_remote_code: bool
    chose_length: bool
    fresh: bool
    scores_pairs: bool
    no_worse_than: float | None
    suite: TaskSuite | None
    tools: ToolSettings


class _Contestant:
    """One of the models, or the baseline."""

    def __init__(self, opened: Opened) -> None:
        self.opened, self.name, self.source, self.tokenizer = opened, opened.name, opened.source, opened.tokenizer
        self.encoder, self.weights = encoder_of(opened), InferenceModel.whole(opened)
        self.task_results: TaskResults = {}

    def run_tasks(self, request: EvalRequest) -> None:
        """It leaves the model loaded, for what follows."""
        if request.suite:
            notice(f"Running the tasks on {self.name}.", style="bold")
            tokens = request.sampling.max_tokens_per_batch
            assert tokens
            self.task_results = request.suite.run(self.weights.scorer(), self.tokenizer, tokens)

    def score(self, pairs: list[Example]) -> list[ExampleScores]:
        scores: list[ExampleScores] = []
        with progress_bar(f"Scoring the file's pairs with {self.name}", len(pairs)) as advance:
            for pair in score_in_chunks(self.weights.scorer(), pairs) if pairs else ():
                scores.append(pair)
                advance(len(scores), "")
        return scores

    def reads_like(self, other: "_Contestant") -> bool:
        """Whether it can score the other's tokens."""
        ours, theirs = self.tokenizer, other.tokenizer
        is_same = ours.get_vocab() == theirs.get_vocab() and ours.chat_template == theirs.chat_template
        return is_same and self.opened.limit >= other.opened.limit

    def borrow_template(self, model: "_Contestant") -> None:
        """For a baseline whose own has no tools. Validation gives the starting model the trial's template too."""
        is_lacking = self.encoder.template.tool_support < model.encoder.template.tool_support
        if is_lacking and self.tokenizer.get_vocab() == model.tokenizer.get_vocab():
            notice(f"The chat template of {self.name} cannot call tools, so it gets that of {model.name}.")
            self.tokenizer.chat_template = model.tokenizer.chat_template
            self.encoder = encoder_of(self.opened)

    def borrow_processor_kwargs(self, model: "_Contestant") -> None:
        """For the model's own start, which validation also shows each image as the trial does."""
        settings = model.source.trained_with()
        kwargs = settings.get("processor_kwargs")
        if kwargs and sources.began_with(settings.get("model_fingerprint"), [self.source] * 2):
            notice(f"{self.name} gets the `processor_kwargs` that {model.name} was trained with.")
            set_processor(self.tokenizer, dataclasses.replace(processor_of(self.tokenizer), kwargs=kwargs))

    def stays_near(self, baseline: "_Contestant") -> bool:
        """Whether it was trained from the baseline, by a method that is meant to stay near its start."""
        if not sources.began_with(self.source.trained_with().get("model_fingerprint"), [baseline.source] * 2):
            return False
        return method_named(read_manifest(self.source.adapter or Path(self.source.weights)).method).stays_near_start


@running_files_once()
def evaluate(request: EvalRequest) -> EvalResults:
    models, base = _open(request)
    everyone = [*models, *filter(None, [base])]
    if not (request.sampling.max_tokens_per_batch or models[0].opened.is_reward_model):
        tokens = shared_batch_tokens([model.weights for model in everyone])
        request = dataclasses.replace(request, sampling=request.sampling.but(max_tokens_per_batch=tokens))
    if request.data:
        results = _OnPrompts(request, request.data, models, base).results()
    else:
        for model in everyone:
            with model.weights:
                model.run_tasks(request)
        results = [ModelResult(model.name, None, {}) for model in models]
    if suite := request.suite:
        before = base.task_results if base else None
        both = zip(results, models, strict=True)
        results = [dataclasses.replace(found, tasks=suite.scores(model.task_results, before)) for found, model in both]
    return EvalResults(
        request.data.path if request.data else None, base.name if base else None, results, request.no_worse_than
    )


def _open(request: EvalRequest) -> tuple[list[_Contestant], _Contestant | None]:
    """The models and the baseline. All are language models, or all are reward models."""
    cache, base = request.cache, None
    to_score = not (request.baseline or request.judge or request.suite or request.tools.tool_code)

    def opened(source: sources.ModelSource) -> _Contestant:
        return _Contestant(open_model(source, request.trust_remote_code, to_score))

    models = [opened(sources.resolve(name, cache)) for name in request.names]
    first = models[0].source
    if are_reward_models := not request.suite and all(model.opened.is_reward_model for model in models):
        if request.baseline or request.judge:
            raise InputError("A reward model writes no answers to compare. Leave out `--baseline` and `--judge`.")
        if request.tools.tool_code:
            raise InputError("A reward model calls no tools. Leave out `--tool` and `--environment`.")
    elif request.baseline:
        base = opened(sources.resolve(request.baseline, cache))
    elif first.adapter or first.trained_with():
        base = opened(sources.starting_model(first, cache))
    if not base and (request.no_worse_than is not None or (request.judge and request.judge.endpoint)):
        needs = "`--no-worse-than`" if request.no_worse_than is not None else "An endpoint judge"
        raise InputError(f"{needs} compares a model with another. Name that one with `--baseline`.")
    for model in [] if are_reward_models else filter(None, [*models, base]):
        model.opened.require_language_model()
    if base:
        base.borrow_processor_kwargs(models[0])
    if base and request.tools.tool_code:
        base.borrow_template(models[0])
    elif request.data and not request.tools.tool_code:
        _warn_if_trained_with_tools(models)
    return models, base


def _warn_if_trained_with_tools(models: list[_Contestant]) -> None:
    for model in models:
        section = model.source.trained_with().get("on_policy") or {}
        if section.get("tools") or section.get("environment"):
            warn(f"{model.name} was trained with tools, and has none here. Name them with `--tool` or `--environment`.")


class _OnPrompts:
    """The evaluation on `--data`. Making it opens the judge and chooses the prompts, and reads no weights."""

    def __init__(self, request: EvalRequest, data: Source, models: list[_Contestant], base: _Contestant | None) -> None:
        self._request, self._models, self._base = request, models, base
        cache, self._everyone = request.cache, [*models, *filter(None, [base])]
        toolbox = self._toolbox = Toolbox.of(request.tools)
        self._agents = {one: Agent(toolbox, one.encoder, one.tokenizer, one.name) for one in self._everyone if toolbox}
        judge = toolbox.with_own_reward(None) if toolbox and not request.judge else request.judge
        self._judge = open_judge(judge, cache, toolbox=toolbox) if judge else None
        self._history = JudgeHistory.of(request.judge, cache)
        self._lineages = {model: lineage_of(model.source, cache) for model in self._everyone}
        self._unseen = UnseenPrompts([*self._lineages.values(), *self._history.lineages])
        self._asked, self._keys = self._read(data)
        self._independent = independent_keys([one.prompt for one in self._asked])
        self._part = locate(data, "paired", cache, held_out=True)[0]

    def _read(self, data: Source) -> tuple[list[Asked], dict[str, int]]:
        """The prompts to answer, and for each row that has one of them, that prompt's key by the row's origin."""
        request, unseen, keys = self._request, self._unseen, dict[str, int]()

        def noted() -> Iterator[Prompt | SkippedRow]:
            for row in read_prompts(data, self._models[0].tokenizer, request.cache):
                if isinstance(row, Prompt):
                    keys[row.origin] = row.key
                yield row

        prompts = unseen.choose(noted(), request.most_prompts, data.path)
        if (distinct := len(set(keys.values()))) < len(keys):
            notice(f"{len(keys):,} rows hold {distinct:,} different prompts, and each counts once.")
        if len(prompts) < (usable := distinct - len(unseen.left_out)):
            notice(f"Using {len(prompts):,} of {usable:,} prompts. `--prompts` sets how many.")
        prompts = list(map(self._toolbox.offered_to, prompts)) if self._toolbox else prompts
        encoders = [model.encoder for model in self._everyone if not model.opened.is_reward_model]
        asked = unseen.encoded(prompts, encoders, request.sampling.max_new_tokens)
        if not asked and unseen.left_out:
            raise unseen.none_left(data.path, "Give `--data` other prompts.")
        if not asked:
            raise InputError(f"No prompt of {data.path} suits the chat templates and the contexts of all these models.")
        if unseen.left_out:
            notice(left_out_sentence(len(unseen.left_out)))
        chosen = {one.prompt.key for one in asked}
        return asked, {origin: key for origin, key in keys.items() if key in chosen}

    def results(self) -> list[ModelResult]:
        if self._base:
            return list(self._against(self._base))
        return list(map(self._ranking if self._models[0].opened.is_reward_model else self._alone, self._models))

    def _questions(self, model: _Contestant) -> Questions:
        index, sampling = self._everyone.index(model), self._request.sampling
        return Questions.of(self._asked, index, model.tokenizer, sampling, self._agents.get(model))

    def _pairs(self, model: _Contestant) -> list[Example]:
        return pairs_at(self._part, model.encoder, self._keys) if self._request.scores_pairs else []

    def _accuracy(self, pairs: list[Example], values: list[list[Any]]) -> Estimate:
        right = [0.5 if chosen == rejected else float(chosen > rejected) for chosen, rejected in values]
        return Accuracy.of([self._independent[self._keys[pair.origin]] for pair in pairs], right).share

    def _logp_accuracy(self, pairs: list[Example], logps: list[ExampleScores]) -> dict[str, Estimate]:
        means = [[side.mean() for side in pair] for pair in logps]
        return {"eval_logp_accuracy": self._accuracy(pairs, means)} if pairs else {}

    def _against(self, base: _Contestant) -> Iterator[ModelResult]:
        request, judge, cache = self._request, self._judge, self._request.cache
        with base.weights as weights:
            base.run_tasks(request)
            key = [base.source.answering_fingerprint(), weights.arithmetic, weights.placement.device.type]
            baseline = baseline_answers(self._questions(base), weights.scorer, key, base.name, cache, SCORING_TOKENS)
            if base_pairs := self._pairs(base):
                count = sum(len(pair.prompt) + sum(len(one.ids) for one in pair.answers) for pair in base_pairs)
                notice(
                    f"Each model also scores {len(base_pairs):,} pairs of {count:,} tokens in all. "
                    "`--no-pairs` skips that."
                )
            base_logps = base.score(base_pairs)
        agreed = None
        if judge:
            judge.prepare(baseline.responses)
        if judge and not (self._toolbox and expects_tool_use(judge)):
            prompts = [one.prompt for one in self._asked]
            agreed = agreement(judge, self._history, prompts, [self._part], base.encoder, base.tokenizer, cache)

        for model in self._models:
            with model.weights as weights:
                model.run_tasks(request)
                notice(f"Evaluating {model.name}.", style="bold")
                comparable = model.reads_like(base)
                questions = self._questions(model)
                answers = model_answers(questions, weights.scorer(), baseline if comparable else None, SCORING_TOKENS)
                pairs = base_pairs if comparable else self._pairs(model)
                own = self._logp_accuracy(pairs, logps := model.score(pairs))
            notes = judge_notes(judge, model.source.trained_with())
            if not comparable:
                notes.append(_NOT_COMPARABLE)
            elif pairs:
                both = zip(logps, base_logps, strict=True)
                rewards = [[(a - b).sum() for a, b in zip(mine, theirs, strict=True)] for mine, theirs in both]
                own["eval_accuracy"] = self._accuracy(pairs, rewards)
            conditions = self._conditions(model, base, agreed)
            yield ModelResult(
                model.name, compare(answers, baseline, judge, model.stays_near(base), conditions, notes), own
            )

    def _conditions(self, model: _Contestant, base: _Contestant, agreed: Accuracy | None) -> Conditions:
        request, lineage = self._request, self._lineages[model]
        keys = [key for one in self._asked for key in one.prompt.training_keys]
        return dataclasses.replace(
            self._history.conditions(self._judge, lineage),
            trials=len(self._models) * lineage.looks_on(keys),
            left_out=len(self._unseen.left_out),
            agreement=agreed,
            prompts_unknown=not request.fresh and lineage.may_know_more_than(self._lineages[base]),
            chose_length=request.chose_length,
        )

    def _alone(self, model: _Contestant) -> ModelResult:
        with model.weights as weights:
            model.run_tasks(self._request)
            notice(f"Evaluating {model.name}, with no baseline.", style="bold")
            responses, pairs = self._questions(model).ask(weights.scorer(), "Answering"), self._pairs(model)
            own = self._logp_accuracy(pairs, model.score(pairs))
        judgements = [Judgement(None)] * len(responses)
        keys = [str(self._independent[one.prompt.key]) for one in responses]
        if judge := self._judge:  # against themselves, which gives each answer's score
            judge.prepare(responses)
            judgements = judge.compare(responses, responses)
            unjudged = [one.score is None for one in judgements]
            own["eval_unjudged_rate"] = Accuracy.of(keys, unjudged).share
        answers = [judged_answer(a.completion, b.score, b.parts) for a, b in zip(responses, judgements, strict=True)]
        estimates = answer_estimates(keys, answers)
        shown = [(one.prompt.text, answer) for one, answer in zip(responses, answers, strict=True)]
        return ModelResult(
            model.name, None, estimates | own, shown, thumbnails=[one.prompt.thumbnails for one in responses]
        )

    def _ranking(self, model: _Contestant) -> ModelResult:
        if not (pairs := pairs_at(self._part, model.encoder, self._keys)):
            raise InputError(f"{model.name} is a reward model, and {self._part.name} has no pairs for it to rank.")
        with model.weights:
            rewards = [[side[0] for side in pair] for pair in model.score(pairs)]
        return ModelResult(model.name, None, {"eval_accuracy": self._accuracy(pairs, rewards)})
