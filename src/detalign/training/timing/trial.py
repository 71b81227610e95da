"""Times a trial's real parts on a few steps, a few prompts and a few held-out examples."""

import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from detalign.common.terminal import notice
from detalign.data.examples import in_memory, lengths_of
from detalign.runtime.protocol import Outcome, Runtime
from detalign.runtime.storage.cache import diverting
from detalign.training.on_policy import OnPolicySteps, SampledLossEvaluator
from detalign.training.steps import EpochSteps, StepSource
from detalign.training.timing.costs import UnitCosts
from detalign.training.timing.counting import Attempt
from detalign.training.timing.samples import Gauge, SampledJudge, SampledMaker, SampledSetup, forget_images
from detalign.training.timing.stopwatch import Stopwatch
from detalign.training.trial.assemble import Parts, assemble
from detalign.training.validation import HeldOutEvaluator, Validation

_FEWEST_BATCHES, _MOST_BATCHES, _ENOUGH_SECONDS = 2, 6, 20
"""Of those that are timed, after the warm-up."""


def time_work(attempt: Attempt, runtime: Runtime, began: float) -> UnitCosts:
    """All ranks must call it. They were started at `began`, and `runtime` has a folder that will be thrown away."""
    device, watch = attempt.setup.placement.device, Stopwatch(began)
    gauge = Gauge(watch, attempt.setup.placement, attempt.fewer)
    warm_up = 2 if device.type == "cuda" or attempt.setup.settings.torch_compile else 1
    setup, state = _sampled(attempt, gauge, warm_up + _MOST_BATCHES), attempt.state
    with diverting(runtime.scratch / "cache", "answers", "judge-scores", "reference"), contextlib.ExitStack() as stack:
        parts = assemble(setup, runtime, attempt.manifest, state, attempt.resumed, None)
        if isinstance(source := parts.source, OnPolicySteps):
            maker, judge = SampledMaker(**vars(source.maker), gauge=gauge), setup.hp.training_judge
            if maker.server:
                stack.callback(maker.server.close)
            if maker.judge and judge and judge.endpoint:
                maker = replace(maker, judge=SampledJudge(maker.judge, judge, gauge))
            parts = replace(parts, source=replace(source, maker=maker))
        step_seconds, lengths = _time_steps(attempt, setup.inputs.steps, parts, watch, warm_up)
        notice("Timing a validation and two checkpoints.")
        _time_validation(attempt, parts, gauge)
        with watch.apart("saving"):
            parts.checkpointer.save(state, is_result=False)
            with watch.apart() as storing:
                parts.checkpointer.wait()
            # The host stores a checkpoint while a GPU trains on to the next.
            hidden = step_seconds * setup.schedule.steps / len(setup.schedule.save_at) * (device.type == "cuda")
            watch.charge([max(storing[0] - hidden, 0), 0])
        with watch.apart("end"):
            parts.checkpointer.save(state, is_result=True)
            parts.checkpointer.wait()
            runtime.finish(Outcome("completed", state.step, state.step))
    seconds, requests = ({part: float(cost[at]) for part, cost in watch.costs.items()} for at in (0, 1))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    sampled = (float(np.mean(lengths)), setup.hp.answer_limit or 0) if lengths else None
    return UnitCosts(seconds, requests, attempt.set_up_seconds, name, sampled)


def _sampled(attempt: Attempt, gauge: Gauge, batches: int) -> SampledSetup:
    """Each rank has as much of a step as in the real trial. The steps are those nearest to the mean in tokens."""
    inputs, size = attempt.setup.inputs, math.ceil(attempt.setup.settings.step_size / attempt.fewer)
    held_out, steps, all_tokens = inputs.held_out, replace(inputs.steps, size=size), 0
    inputs = replace(inputs, steps=steps)
    if not attempt.sampled_tokens:
        few = in_memory([held_out[index] for index in range(min(gauge.sizes[-1], len(held_out)))])
        inputs = replace(inputs, held_out=few)
    if not attempt.sampled_tokens and isinstance(steps, EpochSteps):
        indices, tokens = attempt.batches()
        whole = [at for at, own in enumerate(indices) if len(own) == max(map(len, indices[:2]))]
        mean = np.mean(tokens)
        typical = sorted(whole, key=lambda at: abs(tokens[at] - mean))[:batches]
        train = in_memory([steps.examples[index] for at in typical for index in indices[at][:size]])
        inputs = replace(inputs, train=train, steps=EpochSteps(train, size, None, False))
        all_tokens = int(steps.examples.lengths.sum() + held_out.lengths.sum())
    return SampledSetup(**vars(replace(attempt.setup, inputs=inputs)), gauge=gauge, all_tokens=all_tokens)


def _time_steps(
    attempt: Attempt, batches: StepSource, parts: Parts, watch: Stopwatch, warm_up: int
) -> tuple[float, list[float]]:
    """Returns the seconds of a step, and the mean length of the answers of each batch that was sampled."""
    state, updates = attempt.state, attempt.setup.hp.updates_per_batch
    first, steps = state.step, parts.source.steps_after(state.step, None)
    most = min(warm_up + _MOST_BATCHES, max((attempt.setup.schedule.steps - first) // updates, 1))
    timed, lengths = list[np.ndarray](), list[float]()
    while len(timed) < min(warm_up + _FEWEST_BATCHES, most) or (
        len(timed) < most and np.sum(timed[warm_up:], axis=(0, 1))[0] < _ENOUGH_SECONDS
    ):
        timed.append(np.zeros((2, 2)))
        notice(f"Timing batch {len(timed)} of at most {most}.")
        forget_images(parts.updater.runner.scorer)
        for _ in range(updates):
            with watch.apart() as making:
                step = next(steps)
            with watch.apart() as training:
                parts.updater.update(step, state.step + 1)
            state.step += 1
            lengths += [step.metrics["answer_tokens"]] if "answer_tokens" in step.metrics else []
            timed[-1] += (making, training) if attempt.sampled_tokens else (0 * making, making + training)

    with watch.apart():
        read = itertools.islice(batches.steps_after(-(-first // updates), None), len(timed))
        tokens = [sum(sum(lengths_of(one)) + attempt.sampled_tokens for one in batch.examples) for batch in read]
    warm_up = min(warm_up, len(timed) - 1)
    a_token = np.sum(timed[warm_up:], axis=0) / sum(tokens[warm_up:])
    watch.costs["sampling"], watch.costs["training"] = a_token / (updates * attempt.fewer)
    slower_at_first = sum(one[1, 0] for one in timed[:warm_up]) - a_token[1, 0] * sum(tokens[:warm_up])
    watch.charge([max(slower_at_first, 0), 0])  # as by compiling
    return float(np.mean(timed[warm_up:], axis=0)[:, 0].sum()) / updates, lengths


def _time_validation(attempt: Attempt, parts: Parts, gauge: Gauge) -> None:
    watch, validation = gauge.watch, Validation(attempt.state.step, parts.validator.best_by, None)
    for evaluator in parts.validator.evaluators:
        if isinstance(evaluator, HeldOutEvaluator):
            replace(evaluator, held_out=in_memory([evaluator.held_out[0]])).evaluate(validation)  # warms up
            forget_images(evaluator.runner.scorer)
            times = attempt.setup.inputs.held_out.lengths.sum() / evaluator.held_out.lengths.sum()
            with watch.apart("validation"), watch.scaled(times / gauge.fewer):
                evaluator.evaluate(validation)
        elif isinstance(evaluator, SampledLossEvaluator) and isinstance(parts.source, OnPolicySteps):
            own = replace(evaluator, maker=parts.source.maker)
            prompts = [own.prompts[index].prompt for index in range(min(own.most, len(own.prompts)))]
            with watch.apart("validation"):
                gauge.charge_answers(
                    lambda count: replace(own, most=count).evaluate(validation),  # noqa: B023
                    prompts,
                    own.maker.sampling,
                )
