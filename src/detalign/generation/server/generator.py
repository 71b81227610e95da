"""Samples on a vLLM server. Rank 0 talks to it, and every rank gets the result."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

from detalign.common.errors import DetalignError, InputError, Preempted, UnavailableError
from detalign.common.files import hash_value
from detalign.common.terminal import notice
from detalign.config.generation import Sampling
from detalign.config.server import ServerSettings
from detalign.data.images.ids import has_images
from detalign.generation.completion import CompletionReader
from detalign.generation.generator import Progress, SampledTokens
from detalign.generation.server.client import CompletionRequest, ServedWeights, ServerRefused
from detalign.generation.server.senders import Sender
from detalign.generation.server.weights_check import WeightsCheck
from detalign.methods.records import Ids
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks

T = TypeVar("T")
Answers = list[list[SampledTokens]]

_LONGEST_PAUSE, _POLL_SECONDS = 15.0, 0.5


def require_text(prompts: Iterable[Ids]) -> None:
    if any(map(has_images, prompts)):
        raise InputError(
            "A vLLM server cannot answer prompts with images. It would resize and tokenize them in its own way, so its "
            "answers might not be to the prompts that we read. Leave the server out."
        )


def _is_one_of_equals(logp: float) -> bool:
    return (count := round(math.exp(-logp))) > 1 and math.isclose(logp, -math.log(count), abs_tol=1e-5)


class ServerGenerator:
    """No answer is sampled from weights that have not passed `WeightsCheck`. Call `open` first, and `close` last."""

    def __init__(
        self,
        settings: ServerSettings,
        sender: Sender,
        reader: CompletionReader,
        limit: int | None,
        policy: Callable[[], Scorer],
        model_name: str,
        is_preempted: Callable[[], bool] = lambda: False,
    ) -> None:
        """`limit` is for a prompt and its answer together. `policy` is called for each check.

        While the server is away, any call ends in `Preempted` once `is_preempted` says so on rank 0.
        """
        self.reader, self._settings, self._sender, self._client = reader, settings, sender, sender.client
        self._limit, self._policy, self._model_name, self._is_preempted = limit, policy, model_name, is_preempted
        self.overlaps = settings.overlap
        self.gap = 0.0
        """Between the server's log-probs and ours, at the last check."""
        self._checked: ServedWeights | None = None
        self._ahead: tuple[list[CompletionRequest], AsyncResult[Answers] | None] | None = None
        self._background: ThreadPool | None = None

    def open(self, prompt: Ids, longest: int, sampling: Sampling, logps: bool) -> None:
        """Refuses a server that cannot do this work. `prompt` is for the checks, and `longest` the longest's length."""
        require_text([prompt])

        def attempt() -> None:
            self._meet(prompt)
            self._room(longest, sampling)
            self._begin_turn(first=True)
            try:
                if logps:
                    ranks.on_rank_zero(lambda: self._require_logps_at(sampling))
            finally:
                self._end_turn()

        self._opening(attempt)
        notice(f"Sampling on {self._settings.url}, whose log-probs are within {self.gap:.1g} of ours.")

    def check_model(self, prompt: Ids) -> None:
        """In place of `open`: refuses a server that was started with another model, and sends it nothing."""

        def attempt() -> None:
            self._meet(prompt)
            ranks.on_rank_zero(self._sender.begin_turn)
            try:
                self._compare_own_weights()
            finally:
                self._end_turn()

        self._opening(attempt)
        self.close()

    def _meet(self, prompt: Ids) -> None:
        self._served = ranks.on_rank_zero(self._client.model)
        self._check = WeightsCheck(prompt, self._served.limit, self._settings.max_gap)

    def _compare_own_weights(self) -> None:
        """Those that the server was started with, before ours overwrite them."""
        if ranks.on_rank_zero(self._sender.starts_as_ours):
            self._compare(ServedWeights(self._served.name, self._sender.version), first=True)

    def _opening(self, attempt: Callable[[], None]) -> None:
        try:
            self._retrying(attempt)
        except BaseException as error:
            self.close()
            if isinstance(error, DetalignError) and not isinstance(error, UnavailableError):
                raise InputError(str(error)) from None
            raise

    def close(self) -> None:
        if self._background:
            self._background.terminate()
        if ranks.is_rank_zero():
            self._sender.close()
        self._client.close()

    def take_weights(self, policy: Scorer) -> None:
        self._policy = lambda: policy  # the sender knows whether its weights have changed

    def sample(
        self, prompts: Sequence[Ids], sampling: Sampling, keys: Sequence[int], logps: bool, progress: Progress
    ) -> Answers:
        requests = self._requests(prompts, sampling, keys, logps)

        def attempt() -> Answers:
            if self._ahead and self._ahead[0] == requests:
                (_, pending), self._ahead = self._ahead, None
                return ranks.on_rank_zero(lambda: pending.get() if pending else [])
            self._begin_turn()
            return ranks.on_rank_zero(lambda: self._complete(requests, progress))

        return self._retrying(attempt)

    def sample_ahead(self, prompts: Sequence[Ids], sampling: Sampling, keys: Sequence[int], logps: bool) -> None:
        """Starts on what `sample` will be asked for later, with the weights as they are now."""
        requests, pending = self._requests(prompts, sampling, keys, logps), None
        self._retrying(self._begin_turn)
        if ranks.is_rank_zero():
            self._background = self._background or ThreadPool(1)
            pending = self._background.apply_async(self._complete, (requests, lambda done: None))
        self._ahead = requests, pending

    def _requests(
        self, prompts: Sequence[Ids], sampling: Sampling, keys: Sequence[int], logps: bool
    ) -> list[CompletionRequest]:
        require_text(prompts)
        return [
            CompletionRequest(
                prompt.tolist(),
                sampling.answers,
                self._room(len(prompt), sampling),
                int(hash_value([sampling.seed, int(key)])[:15], 16),  # vLLM adds each answer's number to it
                sampling.temperature,
                sampling.top_p,
                self.reader.stops,
                logps,
            )
            for prompt, key in zip(prompts, keys, strict=True)
        ]

    def _room(self, prompt: int, sampling: Sampling) -> int:
        room = min(sampling.max_new_tokens, self._limit - prompt) if self._limit else sampling.max_new_tokens
        if prompt + room > self._served.limit:
            raise DetalignError(
                f"{self._client.title} takes {self._served.limit:,} tokens, and a prompt with its answer may have "
                f"{prompt + room:,}. Start it with a larger `--max-model-len`."
            )
        return room

    def _complete(self, requests: list[CompletionRequest], progress: Progress) -> Answers:
        """On rank 0, where it ends the turn."""
        assert self._checked
        answers: Answers = []
        try:
            for found in self._client.complete_each(self._checked, requests):
                answers.append(found)
                progress(len(answers))
        except ServerRefused:
            self._require_held()
            raise
        else:
            self._require_held()
            return answers
        finally:
            self._sender.end_turn()

    def _require_held(self) -> None:
        if not self._sender.is_held():
            raise UnavailableError(f"{self._client.title} has lost our weights, as it does when it restarts.")

    def _begin_turn(self, first: bool = False) -> None:
        """Afterwards the server holds the present weights, and they have been checked."""
        ranks.on_rank_zero(lambda: self._ahead[1].wait() if self._ahead and self._ahead[1] else None)
        self._sender.write()
        ranks.on_rank_zero(self._sender.begin_turn)
        try:
            if first:
                self._compare_own_weights()
            if not ranks.on_rank_zero(self._is_current):
                self._checked = None
                sent = ranks.on_rank_zero(self._sender.send)
                self._compare(sent, first)
                self._checked = sent
        except BaseException:
            self._end_turn()
            raise

    def _end_turn(self) -> None:
        if ranks.is_rank_zero():
            self._sender.end_turn()

    def _is_current(self) -> bool:
        return bool(self._checked and self._checked.version == self._sender.version and self._sender.is_held())

    def _compare(self, weights: ServedWeights, first: bool) -> None:
        def ask(request: CompletionRequest) -> list[SampledTokens]:
            return ranks.on_rank_zero(functools.partial(self._client.complete, weights, request))

        found = self._check.difference(self._policy(), ask)
        self.gap, title = found.gap, self._client.title
        if not found.is_rounding:
            ranks.on_rank_zero(lambda: None if first else self._require_held())
            limit = "`max_gap` allows" if self._settings.max_gap else "rounding explains"
            gap = f"Its log-probs differ from ours by {found.gap:.2g} a token, where {limit} {found.limit:.2g}."
            dtype = str(self._policy().placement.compute_dtype).removeprefix("torch.")
            raise DetalignError(
                f"{title} has another model than {self._model_name}, or a lower precision. It was started with "
                f"{self._served.root}. {gap} Serve this model, with `--dtype {dtype}` and quantized "
                "only as we quantize it."
                if first
                else f"{title} has stale weights: it accepted ours, and does not compute with them. {gap} Restart it."
            )
        if self._check.is_stuck:
            if not ranks.on_rank_zero(self._rounds_the_change_away):
                raise DetalignError(
                    f"{title} has stale weights: it accepted ours, and does not compute with them. Its log-probs "
                    "have stayed the same to the last bit over several updates that changed ours. Restart it."
                )
            self._check.forget()

    def _rounds_the_change_away(self) -> bool:
        louder = self._sender.send_amplified()
        return bool(louder and self._client.complete(louder, self._check.request) != [self._check.last_answer])

    def _require_logps_at(self, sampling: Sampling) -> None:
        """vLLM gives log-probs from before both the temperature and `top_p`, or from after both."""
        is_scaled, is_cut = sampling.temperature != 1, sampling.top_p != 1
        if not (is_scaled or is_cut):
            return
        if is_scaled and is_cut:
            raise InputError(
                "A vLLM server gives no log-probs at a temperature without also cutting them at `top_p`, which would "
                "bias the correction for its answers. Set `on_policy.top_p` or `on_policy.temperature` to 1."
            )
        assert self._checked
        (answer,) = self._client.complete(self._checked, self._check.request, top_k=1)
        # After that cut a token is certain, or one of a few with equal logits, as is common in 16 bits.
        is_processed = all(logp == 0 or _is_one_of_equals(logp) for logp in answer.logps or ())
        if is_processed != is_scaled:
            fault = "ignore the temperature" if is_scaled else "are taken after `top_p` has cut them"
            mode = "processed_logprobs" if is_scaled else "raw_logprobs"
            raise InputError(
                f"{self._client.title} gives log-probs that {fault}. Start it with `--logprobs-mode {mode}`."
            )

    def _retrying(self, attempt: Callable[[], T]) -> T:
        failed_at, pause = None, 0.5
        while True:
            try:
                return attempt()
            except UnavailableError as error:
                self._checked = None  # what comes back may be another server
                failed_at = failed_at or time.monotonic()
                ranks.on_rank_zero(functools.partial(self._pause, error, failed_at, pause))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _pause(self, error: UnavailableError, failed_at: float, pause: float) -> None:
        patience = self._settings.retry_seconds
        if (left := failed_at + patience - time.monotonic()) <= 0:
            raise UnavailableError(f"{error} It did not come back within {patience:g} seconds.")
        if pause < 1:
            notice(f"{error} Trying again for {patience:g} seconds.")
        until = time.monotonic() + min(pause, left)
        while (left := until - time.monotonic()) > 0:
            if self._is_preempted():
                raise Preempted
            time.sleep(min(left, _POLL_SECONDS))
