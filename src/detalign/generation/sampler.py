"""Our own generator: answers from a model in this process, which may be adapted or sharded."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from detalign.common.errors import DetalignError
from detalign.config.generation import MOST_ROWS, Sampling
from detalign.generation import noise
from detalign.generation.completion import CompletionReader
from detalign.generation.decoding import Decoding, VirtualTokenDecoding
from detalign.generation.fused_norms import fused_norms
from detalign.generation.generator import Progress, SampledTokens, stop_tokens
from detalign.generation.onednn import faster_linear
from detalign.methods.records import Ids
from detalign.models.classes import decoder_of
from detalign.models.forward import has_virtual_tokens
from detalign.models.image_probe import expect_images_in
from detalign.models.memory.free import tokens_that_fit
from detalign.models.memory.shape import shape_of_model
from detalign.models.positions import model_limit
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.shards import reshard


class Sampler:
    """Only `Sampling` applies, not the penalties of the model's generation config, so that models compare alike."""

    def __init__(self, scorer: Scorer, tokenizer: Any, max_length: int | None = None) -> None:
        """`max_length` limits a prompt and its answer together. By default the model's positions do."""
        self._scorer = scorer
        self._limit = max_length or model_limit(scorer.transformer.config)
        self.reader = CompletionReader(tokenizer, stop_tokens(scorer.transformer.generation_config, tokenizer))
        # Ranks that gather each other's weights must run every forward pass together.
        self._in_step = scorer.placement.split.sharding in ("zero3", "fsdp2")
        self._token_keys = torch.empty(0)

    def take_weights(self, policy: Scorer) -> None:
        self._scorer = policy  # nothing is copied: it samples from the very weights that are trained

    def sample(
        self, prompts: Sequence[Ids], sampling: Sampling, keys: Sequence[int], logps: bool, progress: Progress
    ) -> list[list[SampledTokens]]:
        expect_images_in(self._scorer, prompts)
        if has_virtual_tokens(self._scorer.model):  # PEFT takes no positions with them, so prompts cannot be padded
            sampling = sampling.but(max_tokens_per_batch=1)
        sampling = sampling.but(max_tokens_per_batch=sampling.max_tokens_per_batch or self._tokens_that_fit)
        placement = self._scorer.placement
        longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        plans = [
            plan_batches(longest_first[rank :: placement.data_ranks], prompts, sampling)
            for rank in range(placement.data_ranks)
        ]
        plan, mine = plans[placement.data_rank], {}
        with self._generating(sampling):
            for number in range(max(map(len, plans)) if self._in_step else len(plan)):
                batch = plan[number] if number < len(plan) else longest_first[-1:]
                rows = self._decode([prompts[i] for i in batch], [keys[i] for i in batch], sampling, logps)
                for row, index in enumerate(batch if number < len(plan) else []):
                    mine[index] = rows[row * sampling.answers : (row + 1) * sampling.answers]
                progress(sum(len(batch) for other in plans for batch in other[: number + 1]))
        found = {index: rows for part in placement.gather(mine) for index, rows in part.items()}
        return [found[index] for index in range(len(prompts))]

    @functools.cached_property
    def _tokens_that_fit(self) -> int:
        return tokens_that_fit(lambda: shape_of_model(self._scorer.transformer), self._scorer.placement)

    @contextlib.contextmanager
    def _generating(self, sampling: Sampling) -> Iterator[None]:
        scorer, autocast = self._scorer, self._scorer.placement.autocast
        with (
            scorer.evaluating(),
            scorer.own_attention(),
            torch.autocast(scorer.placement.device.type, autocast, enabled=bool(autocast)),
            torch.compiler.set_stance("force_eager"),
            faster_linear(scorer.transformer, scorer.placement.device, autocast),
            fused_norms(decoder_of(scorer.transformer)),
        ):
            try:
                yield
            except torch.OutOfMemoryError:
                raise DetalignError(
                    f"Out of memory while generating batches of {sampling.max_tokens_per_batch:,} tokens. Lower "
                    "`generation.max_tokens_per_batch` (`--max-tokens-per-batch` in a command)."
                ) from None
        reshard(scorer.model)

    def _decode(self, prompts: list[Ids], keys: list[int], sampling: Sampling, logps: bool) -> list[SampledTokens]:
        device, limit = self._scorer.placement.device, self._limit
        rooms = [min(sampling.max_new_tokens, limit - len(p)) if limit else sampling.max_new_tokens for p in prompts]
        # Under sharding a rank may have to run on for as long as any other does.
        room = sampling.max_new_tokens if self._in_step else max(rooms)
        virtual = has_virtual_tokens(self._scorer.model)
        kind, model = (VirtualTokenDecoding, self._scorer.model) if virtual else (Decoding, self._scorer.transformer)
        # ZeRO-3 learns which weights to prefetch in a hook of the outermost module, which may be PEFT's.
        wrapper = self._scorer.model.module if self._scorer.placement.split.sharding == "zero3" else None
        # Sharing adds forward passes, of which ranks that run in step must all have as many.
        shares = sampling.shares_starts and not (self._in_step or self._scorer.stage or virtual)
        batch = kind(model, prompts, sampling.answers, room, limit, device, wrapper, shares)
        position_keys = noise.position_keys(sampling.seed, keys, sampling.answers, room).to(device)
        if len(self._token_keys) != batch.logits.shape[1]:
            self._token_keys = noise.token_keys(batch.logits.shape[1]).to(device)

        answers: list[Any] = [SampledTokens([], [] if logps else None) for _ in range(len(prompts) * sampling.answers)]
        active = list(range(len(answers)))
        for position in range(room):
            tokens = self._draw(batch.logits, position_keys[:, position], sampling)
            batch.append(tokens)
            if logps:
                for answer, logp in zip(active, self._logps(batch.logits, tokens, sampling).tolist(), strict=False):
                    answers[answer].logps.append(logp)
            unfinished = []
            for row, (answer, token) in enumerate(zip(active, tokens.tolist(), strict=False)):  # the one host sync
                answers[answer].ids.append(token)
                if token not in self.reader.stops and position + 1 < rooms[answer // sampling.answers]:
                    unfinished.append(row)
            if not (any(ranks.gather(bool(unfinished))) if self._in_step else unfinished):
                break
            if len(unfinished) < len(active):
                order = batch.keep(unfinished or [0])
                position_keys = position_keys[torch.tensor(order).to(device, non_blocking=True)]
                active = [active[row] for row in order] if unfinished else []
            batch.forward()
        return answers

    def _draw(self, logits: torch.Tensor, keys: torch.Tensor, sampling: Sampling) -> torch.Tensor:
        pipeline = self._scorer.stage.group if self._scorer.stage else None
        if pipeline and not pipeline.is_last:
            return pipeline.from_last(logits.new_empty(len(logits), dtype=torch.long))
        tokens = noise.draw(logits, keys, self._token_keys, sampling.temperature, sampling.top_p)
        return pipeline.from_last(tokens) if pipeline else tokens

    def _logps(self, logits: torch.Tensor, tokens: torch.Tensor, sampling: Sampling) -> torch.Tensor:
        pipeline = self._scorer.stage.group if self._scorer.stage else None
        if pipeline and not pipeline.is_last:
            return pipeline.from_last(logits.new_empty(len(logits), dtype=torch.float32))
        found = (logits.float() / (sampling.temperature or 1)).log_softmax(1).gather(1, tokens[:, None])[:, 0]
        return pipeline.from_last(found) if pipeline else found


def plan_batches(longest_first: list[int], prompts: Sequence[Ids], sampling: Sampling) -> list[list[int]]:
    assert sampling.max_tokens_per_batch
    batches = []
    while longest_first:
        width = len(prompts[longest_first[0]]) + sampling.max_new_tokens
        size = max(min(sampling.max_tokens_per_batch // width, MOST_ROWS) // sampling.answers, 1)
        batches.append(longest_first[:size])
        longest_first = longest_first[size:]
    return batches
