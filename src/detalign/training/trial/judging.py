"""A trial's answers to held-out prompts, compared with the starting model's at the steps that may become its result."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from detalign.common.errors import DetalignError, InputError
from detalign.common.terminal import notice, warn
from detalign.config.answer_metrics import ANSWER_METRICS
from detalign.data.prompts import Prompt, read_prompts
from detalign.data.read.locate import locate
from detalign.data.read.part import Part
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.truncation import UNLIMITED, Limits
from detalign.data.training_prompts import held_out_prompts
from detalign.evaluation import comparison
from detalign.evaluation.answers import (
    Baseline,
    Questions,
    baseline_answers,
    compare,
    expects_tool_use,
    judge_notes,
    model_answers,
)
from detalign.evaluation.comparison import Comparison
from detalign.evaluation.conditions import Accuracy, left_out_sentence
from detalign.evaluation.judge_checks import JudgeHistory, UnseenPrompts, agreement
from detalign.evaluation.lineage import Lineage
from detalign.generation.judges import open_judge
from detalign.generation.judges.base import Judge
from detalign.generation.tools.agent import Agent
from detalign.generation.tools.toolbox import Toolbox
from detalign.methods import Method
from detalign.models.loading.factory import ModelFactory
from detalign.models.positions import model_limit
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks
from detalign.training import samples
from detalign.training.checkpoints.artifacts import Artifacts
from detalign.training.trial.inputs import Inputs
from detalign.training.trial.lineage import TrialLineage
from detalign.training.validation import Validation


@dataclass(frozen=True)
class JudgedPrompts:
    """The prompts that a trial answers, and what is known of the judge and of the prompts that were left out."""

    questions: Questions
    history: JudgeHistory
    unseen: UnseenPrompts
    inputs: Inputs
    day: str


def judged_prompts(
    hp: Method, inputs: Inputs, lineage: Lineage, day: str, wanted_metrics: set[str | None]
) -> JudgedPrompts | None:
    """None if the trial answers no prompts. `wanted_metrics` are those that choose a trial or a step."""
    if not hp.answers_prompts:
        return None
    generation, tokens = hp.generation, hp.max_new_tokens
    history = JudgeHistory.of(hp.judge, hp.cache)
    # Without a judge the answers only show whether the model is sound, and any prompt will do for that.
    unseen = UnseenPrompts([lineage, *history.lineages] if hp.judge else [])
    prompts, unseen.left_out = ranks.on_rank_zero(lambda: (_prompts(hp, inputs, unseen), unseen.left_out))
    # `max_length` limits what is trained on. An answer here may go beyond it, where the model has the positions.
    positions = model_limit(inputs.config)
    total = min(hp.max_length + tokens, positions or UNLIMITED) if hp.max_length else None
    limits = Limits(positions, hp.max_prompt_length, total=total)
    encoder = Encoder(inputs.tokenizer, Recipe(hp.row_kind, limits, day=day))
    toolbox = Toolbox.of(generation)
    agent = Agent(toolbox, encoder, inputs.tokenizer, hp.model) if toolbox else None
    asked = unseen.encoded(list(map(toolbox.offered_to, prompts)) if toolbox else prompts, [encoder], tokens)
    if not asked and unseen.left_out:
        name = "`generation.datasets`" if generation.datasets else "the held-out rows"
        raise unseen.none_left(name, "Name a file of other prompts in `generation.datasets`.")
    if not asked and (hp.judge or wanted_metrics & set(ANSWER_METRICS)):
        raise InputError(
            "No held-out row has a prompt for the model to answer. Name a file of prompts in `generation.datasets`."
        )
    if unseen.left_out:
        notice(f"Judging on {len(asked):,} prompts. {left_out_sentence(len(unseen.left_out))}")
    sampling = generation.sampling(tokens, generation.max_tokens_per_batch)
    questions = Questions.of(asked, 0, inputs.tokenizer, sampling, agent)
    return JudgedPrompts(questions, history, unseen, inputs, day) if asked else None


def _prompts(hp: Method, inputs: Inputs, unseen: UnseenPrompts) -> list[Prompt]:
    if not (named := hp.generation.datasets):
        return _held_out(hp, inputs, unseen)
    rows = itertools.chain.from_iterable(read_prompts(source, inputs.tokenizer, hp.cache) for source in named)
    return unseen.choose(rows, hp.prompts_to_answer, ", ".join(source.path for source in named))


def _held_out(hp: Method, inputs: Inputs, unseen: UnseenPrompts) -> list[Prompt]:
    keep = unseen if unseen.lineages else None
    return held_out_prompts(inputs.prepared.source_splits, hp.prompts_to_answer, inputs.tokenizer, hp.cache, keep)


def _agreement(hp: Method, judge: Judge, asked: JudgedPrompts) -> Accuracy | None:
    """On the pairs of the judged prompts. Where those have none, a judge that reads no columns gets the held-out."""
    if asked.questions.agent and expects_tool_use(judge):
        return None
    inputs = asked.inputs
    limits = Limits(model_limit(inputs.config))
    encoder = Encoder(inputs.tokenizer, Recipe("paired", limits, day=asked.day))

    def on(prompts: Sequence[Prompt], parts: list[Part]) -> Accuracy | None:
        return agreement(judge, asked.history, prompts, parts, encoder, inputs.tokenizer, hp.cache)

    held_out = [split.stored.part for split in inputs.prepared.source_splits if len(split.eval)]
    if not (named := hp.generation.datasets):
        return on(asked.questions.prompts, held_out)
    parts = ranks.on_rank_zero(lambda: [locate(source, "paired", hp.cache, held_out=True)[0] for source in named])
    if (found := on(asked.questions.prompts, parts)) or any(part.kind == "function" for part in judge.parts):
        return found
    return on(ranks.on_rank_zero(lambda: _held_out(hp, inputs, UnseenPrompts(asked.unseen.lineages))), held_out)


@dataclass
class StartingAnswers:
    """The starting model's answers and their judge. All ranks must make each call."""

    asked: JudgedPrompts
    factory: ModelFactory
    budget: int
    judge: Judge | None = None
    baseline: Baseline | None = None
    agreement: Accuracy | None = None

    def open_judge(self, has_worked: bool) -> None:
        hp, use_cpu = self.factory.hp, self.factory.placement.device.type == "cpu"
        toolbox = agent.toolbox if (agent := self.asked.questions.agent) else None
        self.judge = open_judge(hp.judge, hp.cache, has_worked, use_cpu, toolbox) if hp.judge else None

    def from_policy(self, scorer: Scorer) -> None:
        """Before the first step."""
        self._answer(lambda: scorer)

    def from_own_model(self) -> None:
        """Loads the starting model only if the cache lacks its answers, and frees it."""
        with self.factory.frozen(self.factory.start) as model:
            self._answer(model.scorer)

    def model_key(self) -> list[str | None]:
        """What decides the starting model's answers, beside the questions."""
        placement = self.factory.placement
        arithmetic = [*self.factory.frozen(self.factory.start).arithmetic, placement.device.type]
        if placement.autocast:  # in 16 bits other batches give other answers, and an unchanged model would not tie
            arithmetic += [placement.name, str(ranks.count())]
        return [ranks.on_rank_zero(self.factory.start.source.answering_fingerprint), *arithmetic]

    def _answer(self, scorer: Callable[[], Scorer]) -> None:
        name, cache = self.factory.start.source.base_name, self.factory.hp.cache
        self.baseline = baseline_answers(self.asked.questions, scorer, self.model_key(), name, cache, self.budget)

    def prepare_judge(self) -> None:
        if self.judge and self.baseline:
            self.judge.prepare(self.baseline.responses)
            self.agreement = _agreement(self.factory.hp, self.judge, self.asked)
            if self.agreement and not self.agreement.beats_chance:
                warn(
                    f"The judge agrees with the labels on {self.agreement.share.value:.0%} of the held-out pairs, "
                    "which chance could explain. This trial's verdict cannot be a yes."
                )


@dataclass(frozen=True)
class AnswerEvaluator:
    start: StartingAnswers
    scorer: Scorer
    artifacts: Artifacts
    steps: frozenset[int]
    keeps_best: bool
    lineage: TrialLineage
    activity: ClassVar[str] = "judging"

    def evaluate(self, validation: Validation) -> None:
        chooses_best = validation.best_by.metric in self.start.factory.hp.answer_metrics and validation.step > 0
        if not (validation.step in self.steps or (self.keeps_best and (chooses_best or validation.is_best))):
            return
        start, hp = self.start, self.start.factory.hp
        assert start.baseline
        for name in (comparison.FILE, samples.FILE):  # if judging fails, no checkpoint has another step's answers
            self.artifacts.files.pop(name, None)
        notes = judge_notes(start.judge, self.artifacts.trial["settings"])
        lineage, asked = self.lineage.current(), start.asked
        conditions = replace(
            asked.history.conditions(start.judge, lineage),
            trials=lineage.trials,
            # Any other step is the result only where ASHA stopped the trial, or its user picks that checkpoint.
            steps=len(lineage.steps if validation.step in lineage.steps else lineage.steps | self.steps),
            left_out=len(asked.unseen.left_out),
            agreement=start.agreement,
            chose_length=hp.generation.max_new_tokens is not None,
        )
        try:
            answers = model_answers(asked.questions, self.scorer, start.baseline, start.budget)
            found = compare(answers, start.baseline, start.judge, hp.stays_near_start, conditions, notes)
        except DetalignError as error:
            raise DetalignError(f"{error} Step {validation.step} is saved, and a restart judges it.") from None
        if hp.judge and hp.streaming:
            found = _without_streamed(found, asked.questions.prompts, lineage)
        validation.metrics |= found.metrics
        validation.files[comparison.FILE] = json.dumps(found.as_json()) + "\n"
        counted = {pair.key for pair in found.pairs}
        both = zip(start.baseline.responses, answers.responses, strict=True)
        shown = samples.compared_samples((pair for pair in both if pair[0].prompt.hex_key in counted), hp.samples)
        validation.files[samples.FILE] = samples.as_file(shown)


def _without_streamed(found: Comparison, prompts: Sequence[Prompt], lineage: Lineage) -> Comparison:
    """Which prompts a stream holds shows only as it is read."""
    assert found.conditions
    unseen = UnseenPrompts([lineage])
    kept = {prompt.hex_key for prompt in prompts if unseen(prompt)}
    if not kept:
        raise unseen.none_left("`generation.datasets`", "Name a file of prompts that the stream does not hold.")
    conditions = replace(found.conditions, left_out=found.conditions.left_out + len(unseen.left_out))
    return replace(found, pairs=[pair for pair in found.pairs if pair.key in kept], conditions=conditions)
