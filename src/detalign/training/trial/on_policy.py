"""Builds the parts that an on-policy trial has in place of examples from a file. All ranks must make each call."""

from typing import Any

from detalign.data.tokenize.encoding import Encoder
from detalign.data.training_prompts import TrainingPrompts, training_prompts
from detalign.generation.generator import Generator
from detalign.generation.judges import open_judge
from detalign.generation.judges.base import Judge
from detalign.generation.sampler import Sampler
from detalign.generation.tools.agent import Agent
from detalign.generation.tools.toolbox import Toolbox
from detalign.methods.on_policy import SamplingMethod
from detalign.runtime.distributed import ranks
from detalign.runtime.protocol import Runtime
from detalign.training.checkpoints.artifacts import Artifacts
from detalign.training.micro_batches import MicroBatchRunner
from detalign.training.on_policy import OnPolicySteps, SampledLossEvaluator
from detalign.training.reused_batch import ReusedBatch
from detalign.training.rollouts import RolloutMaker
from detalign.training.state import TrainingState
from detalign.training.trial.judging import StartingAnswers
from detalign.training.trial.server import open_server
from detalign.training.trial.setup import Setup
from detalign.training.validation import Evaluator


def training_agent(setup: Setup) -> Agent | None:
    """None unless the answers that are trained on have tools. Validation has environments of its own."""
    hp, inputs = setup.hp, setup.inputs
    if not (isinstance(hp, SamplingMethod) and (toolbox := Toolbox.of(hp.on_policy))):
        return None
    assert isinstance(inputs.train, TrainingPrompts)
    agent = Agent(toolbox, Encoder(inputs.tokenizer, inputs.prepared.recipe), inputs.tokenizer, hp.model)
    agent.check(inputs.train)
    return agent


def training_judge(setup: Setup, start: StartingAnswers | None, agent: Agent | None, has_worked: bool) -> Judge | None:
    """None unless one scores the answers that are trained on. It is validation's judge where the two are the same."""
    hp = setup.hp
    if not hp.training_judge:
        return None
    toolbox = agent.toolbox if agent else None
    environment = toolbox.settings.environment if toolbox else None
    if start and (hp.training_judge, environment) == (hp.judge, hp.generation.environment):
        return start.judge
    return open_judge(hp.training_judge, hp.cache, has_worked, setup.placement.device.type == "cpu", toolbox)


def on_policy_parts(
    setup: Setup,
    runner: MicroBatchRunner,
    policy: Any,
    judge: Judge | None,
    agent: Agent | None,
    artifacts: Artifacts,
    state: TrainingState,
    runtime: Runtime,
) -> tuple[OnPolicySteps, list[Evaluator]]:
    hp, settings, inputs = setup.hp, setup.settings, setup.inputs
    assert isinstance(hp, SamplingMethod) and hp.on_policy and hp.answer_limit
    assert isinstance(inputs.train, TrainingPrompts)
    if judge:
        judge.keep_loaded()
    budget = hp.generation.max_tokens_per_batch
    sampling = hp.on_policy.sampling(hp.answer_limit, budget).but(shares_starts=True)
    generator: Generator = Sampler(runner.scorer, inputs.tokenizer, inputs.max_length)
    if hp.on_policy.server:
        generator = open_server(setup, policy, runner.scorer, state, runtime, sampling)
    maker = RolloutMaker(runner, generator, sampling, judge, hp, agent)
    reused = ReusedBatch(inputs.train, hp.updates_per_batch, state)
    steps = OnPolicySteps(inputs.steps, inputs.train, maker, settings.seed, setup.schedule, artifacts, reused)

    # Held-out examples cost as much as training on their prompts, so they are made only for a metric that is asked for.
    best_by = settings.metric_for_best_model or (settings.scheduler_follows_metric and "eval_loss")
    wanted = {runtime.info.goal.metric, best_by}
    of_the_loss = {f"eval_{metric.name}" for metric in runner.objective.metrics if metric.in_validation}
    if not (wanted & of_the_loss and len(inputs.held_out)):
        return steps, []
    splits = inputs.prepared.source_splits
    held_out = ranks.local_rank_zero_first(lambda: training_prompts(splits, "eval", inputs.tokenizer, hp.cache))
    return steps, [SampledLossEvaluator(runner, held_out, hp.prompts_to_answer, maker, inputs.tokenizer)]
