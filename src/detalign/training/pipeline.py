"""A step's forward and backward passes through the pipeline stages, under a schedule of torch's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from detalign.common.errors import DetalignError
from detalign.models.scorer import explained_out_of_memory
from detalign.training.micro_batches import MicroBatchResult, MicroBatchRunner, Part
from detalign.training.steps import Step
from detalign.training.update import Updater


@dataclass(frozen=True)
class PipelineUpdater(Updater):
    def _accumulate_gradients(self, step: Step, runner: MicroBatchRunner) -> list[MicroBatchResult]:
        """Only the last stage has results."""
        plan = runner.plan(step.examples, runner.batch_size, runner.max_tokens)
        parts = [([step.indices[at] for at in own], [step.examples[at] for at in own]) for own, _ in plan]
        units = sum(map(runner.objective.units, step.examples))
        passes = _Passes(runner, parts, [counts / units for _, counts in plan])
        self.engine.model.train()
        with explained_out_of_memory(max(passes.batches, key=lambda batch: batch.computed_tokens)):
            try:
                passes.run()
            except RuntimeError as error:  # the schedule wraps every error in one of its own
                raise error.__cause__ if isinstance(error.__cause__, DetalignError | RuntimeError) else error from None
        return [result for result, (_, counts) in zip(passes.results, plan, strict=False) if counts]


class _Passes(nn.Module):
    """A schedule sends tensors of one shape, so those are padded to the longest micro-batch. Layers see no padding."""

    def __init__(self, runner: MicroBatchRunner, parts: list[Part], scales: list[float]) -> None:
        super().__init__()
        assert runner.scorer.stage
        self._runner, self._stage, self._parts, self._scales = runner, runner.scorer.stage, parts, scales
        self.batches = [runner.scorer.batch(examples) for _, examples in parts]
        self._frozen = runner.frozen_logps(parts, self.batches, training=True)
        # Before the schedule starts, since a teacher's stages exchange hidden states too.
        pairs = zip(parts, self.batches, strict=True)
        self._heads = [runner.head(examples, batch, training=True) for (_, examples), batch in pairs]
        self._shape = (max(batch.computed_tokens for batch in self.batches), *self._stage.plan.state_shape)
        self.results: list[MicroBatchResult] = []

    def run(self) -> None:
        group, numbers = self._stage.group, torch.arange(len(self.batches))
        states = torch.empty(self._shape, dtype=self._stage.dtype, device="meta", requires_grad=True)
        stage = PipelineStage(
            self,
            group.stage,
            group.size,
            self._runner.scorer.placement.device,
            input_args=numbers[:1] if group.is_first else states,
            output_args=torch.empty((), device="meta", requires_grad=True) if group.is_last else states,
            group=group.group,
        )
        kind = Schedule1F1B if len(numbers) >= group.size else ScheduleGPipe
        schedule = kind(stage, len(numbers), loss_fn=lambda loss, _: loss, scale_grads=False)
        schedule.step(*[numbers] * group.is_first, number=numbers, target=numbers, return_outputs=False)

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        at, runner, taken = int(number), self._runner, 0
        sent: list[Tensor] = []

        def receive(like: Tensor) -> Tensor:  # a padded batch may take several passes
            nonlocal taken
            start, taken = taken, taken + like.shape[0] * like.shape[1]
            return received[start:taken].view(like.shape)

        with self._stage.exchanging(receive, sent.append):
            outputs = runner.scorer.on_this_stage(self.batches[at], self._heads[at])
        if not self._stage.group.is_last:
            states = [part.flatten(0, 1) for part in sent]
            padding = sent[0].new_zeros(self._shape[0] - sum(map(len, states)), *self._shape[1:])
            return torch.cat([*states, padding])
        result = runner.result(*self._parts[at], outputs, self._frozen[at])
        self.results.append(result.detached())
        return result.stats["loss"].sum() * self._scales[at]
