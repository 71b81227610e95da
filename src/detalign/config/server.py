"""The `on_policy.server` section."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import NonNegativeFloat, PositiveFloat, field_validator, model_validator

from detalign.config.base import Section
from detalign.config.roles import MAY_CHANGE

KEY_VARIABLE = "VLLM_API_KEY"
_WHERE_THE_KEY_GOES = f"The server's key goes in the environment variable {KEY_VARIABLE}, so that no file holds it."


class ServerSettings(Section):
    """A vLLM server that samples in place of the trial's own devices."""

    url: Annotated[str, MAY_CHANGE]
    """Such as http://localhost:8000. `server: URL` is short for this."""
    overlap: Annotated[bool, MAY_CHANGE] = False
    """Samples the next batch while this one trains. Its answers then come from weights that are one batch old."""
    weights_dir: Annotated[str | None, MAY_CHANGE] = None
    """A folder that the server and every rank see under the same path. Default: `server` in the cache."""
    max_gap: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """The most by which its log-probs may differ from ours, a token. Default: what rounding explains."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 1800.0
    """Seconds for one request, including its time in the server's queue."""
    retry_seconds: Annotated[NonNegativeFloat, MAY_CHANGE] = 600.0
    """How long to wait for a server that is starting, or that has gone away."""

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        return _WHERE_THE_KEY_GOES if "key" in key.lower() else super().explain_unknown(key)

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _root_of_the_server(cls, address: str) -> str:
        """OpenAI's clients are given the address with `/v1`, and the control routes lie above that."""
        try:
            url = urlsplit(address)
            is_plain = bool(re.fullmatch(r"https?://[^\s@?#]+", address) and url.hostname and url.port != 0)
        except ValueError:  # whose message may quote a password
            is_plain = False
        if not is_plain:
            raise ValueError(
                "a server's address looks like http://localhost:8000, with no credentials and no query. "
                + _WHERE_THE_KEY_GOES
            )
        return address.rstrip("/").removesuffix("/v1")

    def weights_root(self, cache: Path) -> Path:
        return (Path(self.weights_dir).expanduser() if self.weights_dir else cache / "server").absolute()
