"""Requests to an OpenAI-compatible chat server: its key, the fields that it takes, and what its failures mean."""

import asyncio
import json
import os
import random
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from detalign.common.errors import InputError, UnavailableError
from detalign.common.secrets import MASK, redact_text, remember
from detalign.common.terminal import notice
from detalign.config.judge import JudgeSettings

Messages = list[dict[str, Any]]

_TOKENS, _TOKENS_TO_THINK = 1024, 16_384
"""Providers count the limit against the account's rate, so it is raised only for a model that needs more."""
_LIMITS = {"max_tokens", "max_completion_tokens"}
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")
_ABOUT_THE_REQUEST = (400, 413, 422, 451)
_BUSY = (409, 429, 503, 529)
_LONGEST_WAIT, _WORTH_TELLING = 300, 5
_SHOWN = 300


@dataclass(frozen=True)
class Reply:
    text: str
    is_truncated: bool
    model: str
    """As the server names it, which may be the version behind an alias."""


class RequestRefused(Exception):
    """The server works, but not on this request."""


class _Failure(Exception):
    def __init__(self, cause: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(cause)
        self.status, self.wait = status, wait


def is_for_openai_key(endpoint: str) -> bool:
    """Whether it is OpenAI's own server, or the one that OPENAI_BASE_URL names."""

    def origin(address: str) -> tuple[str, str, int]:
        url = urlsplit(address)
        return url.scheme, url.hostname or "", url.port or (443 if url.scheme == "https" else 80)

    scheme, host, port = origin(endpoint)
    is_openai = (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com")
    return is_openai or origin(endpoint) == origin(os.environ.get("OPENAI_BASE_URL", ""))


class ChatServer:
    """Call `ask` inside `async with`. `test` is a question that any working server answers."""

    def __init__(self, settings: JudgeSettings, test: Messages) -> None:
        self._settings, self._test = settings, test
        self._is_openai = is_for_openai_key(str(settings.endpoint))
        self._variable = settings.api_key_env or ("OPENAI_API_KEY" if self._is_openai else None)
        self._key = remember(os.environ.get(self._variable or "", "").strip())
        if settings.api_key_env and not self._key:
            raise InputError(
                f"The judge's `api_key_env` names {self._variable}, which is not set. Export it, or on a cluster "
                f"pass `--config data.secrets.{self._variable}=...`."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{self._variable} holds a character that no key has, such as a line break. Set it again.")
        defaults = {"temperature": 0} | ({} if _LIMITS & settings.request.keys() else {"max_tokens": _TOKENS})
        self._defaults = {key: value for key, value in defaults.items() if key not in settings.request}

    async def __aenter__(self) -> None:
        url = urlsplit(str(self._settings.endpoint))
        path = url.path.rstrip("/").removesuffix("/chat/completions")
        self._client = openai.AsyncOpenAI(
            base_url=f"{url.scheme}://{url.netloc}{path}",
            default_query=dict(parse_qsl(url.query)),
            api_key="unused",  # or it would take OPENAI_API_KEY
            timeout=None,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        # The client also takes an organization, a project and any other headers from the environment.
        ambient = [name for name in self._client.default_headers if name.lower() not in _PLAIN_HEADERS]
        withheld = [] if self._is_openai else [name for name in ambient if name.lower() != "authorization"]
        self._headers: dict[str, Any] = dict.fromkeys(withheld, openai.omit)
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        if self._key and url.query:  # Azure's deployments
            self._headers["api-key"] = self._key

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def ask(self, messages: Messages) -> Reply:
        """Raises RequestRefused, UnavailableError for an outage, or InputError for a wrong address, model or key."""
        tries = timeouts = 0
        while True:
            try:
                return await self._with_fields_it_takes(messages)
            except _Failure as error:
                failure, tries, timeouts = error, tries + 1, timeouts + (error.status == 408)
            status, is_last = failure.status, tries > self._settings.retries
            if status in _ABOUT_THE_REQUEST:
                raise RequestRefused(f"the server sent {failure}")
            is_retried = not status or status in (408, *_BUSY) or status >= 500
            # A moderation filter's 403, a crash or a time-out may be about this request, or about all.
            is_in_doubt = status == 403 or (is_retried and status not in _BUSY and (is_last or timeouts > 1))
            if is_in_doubt and messages != self._test and await self._works():
                try:
                    return await self._with_fields_it_takes(messages)  # an outage may have ended just now
                except _Failure as again:
                    if again.status == status:
                        raise RequestRefused(f"the server keeps failing ({again}), though it answers others") from None
                    failure, is_retried = again, True
            if not is_retried:
                raise InputError(
                    f"The judge {self._settings.name} refuses the request with {failure}. {self._fix(status)}"
                )
            await self._wait(failure, tries)

    async def _wait(self, failure: _Failure, tries: int) -> None:
        name = self._settings.name
        if tries > self._settings.retries:
            raise UnavailableError(f"The judge {name} did not answer in {tries} tries ({failure}).")
        backoff = min(2 ** (tries - 1), 60) * random.SystemRandom().uniform(0.75, 1.25)
        wait = backoff if failure.wait is None else failure.wait
        if wait > _LONGEST_WAIT:
            raise UnavailableError(f"The judge {name} asks to wait for {wait:,.0f} seconds ({failure}).")
        if wait > _WORTH_TELLING:
            notice(f"The judge {name} did not answer ({failure}). Trying again in {wait:.0f} seconds.")
        await asyncio.sleep(wait)

    def _fix(self, status: int | None) -> str:
        if status not in (401, 403):
            return "Check the account's credit." if status == 402 else "Check `endpoint` and `model`."
        if self._variable:
            return f"Check {self._variable}."
        return (
            "No key was sent. Name the environment variable that holds it with `api_key_env`, or set OPENAI_BASE_URL "
            "to this address, to send OPENAI_API_KEY."
        )

    async def _works(self) -> bool:
        try:
            await self._with_fields_it_takes(self._test)
        except _Failure:
            return False
        return True

    async def _with_fields_it_takes(self, messages: Messages) -> Reply:
        """Our own defaults give way where the server names one as its reason. The user's fields never do."""
        fields, unlimited, began_with = dict(self._defaults), False, self._defaults
        while True:
            limit = None if unlimited else next((key for key in _LIMITS if key in fields), None)
            sent = {key: value for key, value in fields.items() if key == limit or key not in _LIMITS}
            try:
                reply = await self._post({"model": self._settings.model, "messages": messages} | sent)
            except _Failure as failure:
                said = str(failure).lower() if failure.status in _ABOUT_THE_REQUEST else ""
                if "temperature" in fields and "temperature" in said:
                    del fields["temperature"]
                elif limit == "max_tokens" and "max_completion_tokens" in said:
                    fields["max_completion_tokens"] = fields.pop("max_tokens")
                elif limit and re.search("token|context", said):
                    unlimited = True  # for this request, whose prompt leaves less room than the limit
                else:
                    raise
                continue
            if reply.is_truncated and limit and fields[limit] < _TOKENS_TO_THINK:
                fields[limit] = _TOKENS_TO_THINK
                continue
            if fields != began_with:
                self._defaults = fields
            return reply

    async def _post(self, body: dict[str, Any]) -> Reply:
        body = {key: value for key, value in (body | self._settings.request).items() if value is not None}
        try:
            # The client's own time-out starts again with each byte, and some servers send newlines while they work.
            async with asyncio.timeout(self._settings.timeout):
                raw = await self._client.post(
                    "/chat/completions", body=body, cast_to=bytes, options={"headers": self._headers}
                )
        except TimeoutError:
            raise _Failure(f"no reply within {self._settings.timeout:g} seconds", 408) from None
        except openai.APIStatusError as error:
            status, headers = error.status_code, error.response.headers
            said = headers.get("location") or error.response.text
            status = 413 if status == 429 and "too large" in said else status  # OpenAI's, if no wait would help
            asked = re.fullmatch(r"\d+(\.\d*)?", headers.get("retry-after", ""))
            cause = f"HTTP {error.status_code}: {self.quote(said)}"
            raise _Failure(cause, status, float(asked[0]) if asked else None) from None
        except openai.APIConnectionError as error:
            raise _Failure(self.quote(str(error.__cause__ or "") or str(error))) from None
        return self._read(raw)

    def _read(self, raw: bytes) -> Reply:
        shown = raw.decode(errors="replace").strip()
        try:
            found = json.loads(raw)
        except ValueError:
            raise _Failure(f"a reply that is cut off, or is not JSON: {self.quote(shown)}") from None
        match found:
            case {"error": error} | {"choices": [{"error": error}, *_]} if error:  # OpenRouter's come with status 200
                code = str(error.get("code")) if isinstance(error, dict) else ""
                status = int(code) if re.fullmatch(r"[45]\d\d", code) else None
                raise _Failure(f"an error in its reply: {self.quote(shown)}", status)
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                text = _text_of(message.get("content")) or _text_of(message.get("refusal"))
                return Reply(text, choice.get("finish_reason") == "length", str(found.get("model")))
        raise _Failure(f"no chat completion, but {self.quote(shown)}", _ABOUT_THE_REQUEST[0])

    def quote(self, text: str) -> str:
        """Both ends of it. Some servers repeat a key that they refuse."""
        text = " ".join(redact_text(text.replace(self._key, MASK) if self._key else text).split())
        return f"`{text}`" if len(text) <= 2 * _SHOWN else f"`{text[:_SHOWN]} ... {text[-_SHOWN:]}`"


def _text_of(content: Any) -> str:
    """Mistral's reasoning models send a list of parts, their thinking among them."""
    match content:
        case str():
            return content
        case list():
            return "".join(map(_text_of, content))
        case {"type": "text", "text": str(text)}:
            return text
    return ""
