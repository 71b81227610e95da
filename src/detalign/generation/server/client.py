"""The requests that a vLLM server is sent, and what their failures mean. None is retried here."""

import os
import ssl
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from detalign.common.errors import DetalignError, InputError, UnavailableError
from detalign.common.secrets import MASK, redact_text, remember
from detalign.config.server import KEY_VARIABLE, ServerSettings
from detalign.generation.generator import SampledTokens
from detalign.runtime.outages import outage_behind

_AT_ONCE = 256
"""Requests in flight. Each is one prompt, since each has a seed of its own."""
_CONNECT_SECONDS, _SHOWN = 10, 400
# vLLM takes whatever a request leaves out from the model's generation config.
_PLAIN_SAMPLING = {
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # only `stop_token_ids` end an answer
}


class ServedModel(NamedTuple):
    name: str
    """What requests call it."""
    root: str
    """The Hub id or folder that the server was started with."""
    limit: int
    """Of a prompt and its answer together."""


@dataclass(frozen=True)
class ServedWeights:
    model: str
    """The name of the model or of an adapter."""
    version: str
    salt: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Of the prefix cache, so that nothing is reused that other weights computed, even after a restart."""


class CompletionRequest(NamedTuple):
    prompt: list[int]
    answers: int
    tokens: int
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    stops: Collection[int] = ()
    logps: bool = True


class ServerRefused(DetalignError):
    """The server answered with an error, which asking again would not change."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class VllmClient:
    def __init__(self, settings: ServerSettings) -> None:
        self.title = f"The vLLM server at {settings.url}"
        self._key = remember(os.environ.get(KEY_VARIABLE, "").strip())
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has, such as a line break. Set it again.")
        self._http = httpx.Client(
            base_url=settings.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.timeout, connect=_CONNECT_SECONDS),
            # A connection that is kept may be closed by the server just as it is used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),
            trust_env=False,  # a proxy for the internet does not reach a server beside the trial
        )

    def close(self) -> None:
        self._http.close()

    def model(self) -> ServedModel:
        match next((card for card in self._cards() if not card.get("parent")), None):
            case {"id": str(name), "root": str(root), "max_model_len": int(limit)}:
                return ServedModel(name, root, limit)
        raise ServerRefused(f"{self.title} does not describe its model as vLLM does. Check the address.")

    def adapters(self) -> list[str]:
        return [card["id"] for card in self._cards() if card.get("parent")]

    def _cards(self) -> list[dict[str, Any]]:
        return self._json("/v1/models").get("data", [])

    def weights_label(self) -> str | None:
        """What the last sender of full weights called them. None if the server takes none."""
        try:
            return str(self._json("/weight_info").get("weight_version"))
        except ServerRefused as refusal:
            if refusal.status == 404:
                return None
            raise

    def load_weights(self, folder: Path, label: str) -> None:
        """The label comes first, so that whoever sent the weights before can tell that they are gone."""
        self._send("/update_weight_version", {"new_version": label})
        self._load("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}, folder)
        self._send("/reset_prefix_cache", {})

    def load_adapter(self, folder: Path, name: str) -> None:
        self._load("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, folder)

    def unload_adapter(self, name: str) -> None:
        self._send("/v1/unload_lora_adapter", {"lora_name": name})

    def _load(self, route: str, body: dict[str, Any], folder: Path) -> None:
        try:
            self._send(route, body, passing=(502, 503, 504))  # vLLM answers 500 to weights that do not fit
        except ServerRefused as refusal:
            self._send("/health")  # as it does when its engine has died
            start = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" if "lora" in route else "the same model"
            raise ServerRefused(
                f"{refusal} It could not load {folder}. It must see that folder under the same path, and be started "
                f"with {start}."
            ) from None

    def complete_each(
        self, weights: ServedWeights, requests: Sequence[CompletionRequest]
    ) -> Iterator[list[SampledTokens]]:
        """In their order. Unlike an executor's, this pool's threads do not keep an interrupted process alive."""
        with ThreadPool(min(len(requests), _AT_ONCE)) as pool:
            yield from pool.imap(lambda request: self.complete(weights, request), requests)

    def complete(self, weights: ServedWeights, request: CompletionRequest, **more: Any) -> list[SampledTokens]:
        is_greedy = not (request.temperature and request.top_p)
        body = {
            "model": weights.model,
            "cache_salt": f"{weights.version}-{weights.salt}",
            "prompt": request.prompt,
            "n": request.answers,
            "max_tokens": request.tokens,
            "seed": request.seed,
            "temperature": 0.0 if is_greedy else request.temperature,
            "top_p": 1.0 if is_greedy else request.top_p,
            "stop_token_ids": sorted(request.stops),
            "logprobs": 0 if request.logps else None,
            "return_token_ids": True,
        }
        choices = self._json("/v1/completions", _PLAIN_SAMPLING | body | more).get("choices", [])
        if len(choices) != request.answers:
            raise ServerRefused(f"{self.title} gave {len(choices)} answers where {request.answers} were asked for.")
        return [self._answer(choice, request) for choice in choices]

    def _answer(self, choice: dict[str, Any], request: CompletionRequest) -> SampledTokens:
        if choice.get("finish_reason") == "abort":
            raise UnavailableError(f"{self.title} gave up on a request.")
        ids, logps = choice.get("token_ids"), (choice.get("logprobs") or {}).get("token_logprobs")
        if not ids or (request.logps and len(logps or ()) != len(ids)):
            raise ServerRefused(f"{self.title} does not return token ids and their log-probs, as vLLM does.")
        if len(ids) < request.tokens and ids[-1] not in request.stops:
            raise ServerRefused(
                f"{self.title} cut an answer off after {len(ids)} of {request.tokens} tokens. Start it with "
                "`--generation-config vllm`, and without `--override-generation-config`."
            )
        return SampledTokens(ids, logps if request.logps else None)

    def _json(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        response = self._send(route, body)
        try:
            return dict(response.json())
        except (TypeError, ValueError):
            said = self._quote(response.text)
            raise ServerRefused(f"{self.title} answered {route} with {said}. Check the address.") from None

    def _send(
        self, route: str, body: dict[str, Any] | None = None, passing: Collection[int] = range(500, 600)
    ) -> httpx.Response:
        try:
            response = self._http.get(route) if body is None else self._http.post(route, json=body)
        except httpx.HTTPError as error:
            kind = UnavailableError if outage_behind(error) else ServerRefused
            raise kind(f"{self.title} did not answer ({self._quote(str(error) or type(error).__name__)}).") from None
        if response.is_success:
            return response
        if (status := response.status_code) in (401, 403):
            raise ServerRefused(f"{self.title} wants its API key (HTTP {status}). Put it in {KEY_VARIABLE}.", status)
        message = f"{self.title} answered {route} with HTTP {status}: {self._quote(response.text)}."
        raise UnavailableError(message) if status in (408, 429, *passing) else ServerRefused(message, status)

    def _quote(self, text: str) -> str:
        return f"`{' '.join(redact_text(text.replace(self._key, MASK) if self._key else text).split())[:_SHOWN]}`"
