"""A session with the Determined master, and its refusals as messages."""

from collections.abc import Iterator
from contextlib import contextmanager

from determined.common import api
from determined.common.api import authentication, certs, errors

from detalign.errors import DetalignError, InputError

_SECONDS_TO_ANSWER = 15


@contextmanager
def connect(subject: str) -> Iterator[api.Session]:
    """Logs in as `det` does, but never asks for a password. `subject` is what the caller is after, for messages."""
    try:
        url = api.canonicalize_master_url(api.get_default_master_url())
    except ValueError as error:
        raise InputError(f"DET_MASTER is not a master's address ({error}). Set it like https://host:8080.") from None
    try:
        certificate = certs.default_load(url)
        _check_reachable(url, certificate)
        with authentication.login_with_cache(url, password="", cert=certificate) as session:
            yield session
    except errors.UnauthenticatedException:
        raise InputError(
            f"The master at {url} does not accept your login: it has expired, or there is none. "
            "Run `det user login`, or set DET_USER and DET_PASS."
        ) from None
    except errors.ForbiddenException:
        raise InputError(
            f"The master at {url} does not let you read {subject}. "
            "Ask an administrator for access to its workspace, or `det user login` as a user who has it."
        ) from None
    except errors.NotFoundException:
        raise InputError(
            f"The master at {url} has no {subject} that you may see. Check the id, DET_MASTER and `det user whoami`."
        ) from None
    except errors.BadRequestException as error:
        raise DetalignError(f"The master at {url} failed to give {subject}: {error}") from None


def _check_reachable(url: str, certificate: certs.Cert) -> None:
    """Determined's own first request would retry for a long time, and wait for ever on a silent host."""
    try:
        api.UnauthSession(url, certificate, max_retries=2).get("info", timeout=_SECONDS_TO_ANSWER).json()["cluster_id"]
    except (errors.BadRequestException, OSError, KeyError, TypeError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise InputError(
                f"The certificate of the master at {url} is not trusted. "
                "Accept it once with `det user login`, or set DET_MASTER_CERT_FILE."
            ) from None
        raise InputError(
            f"No Determined master answers at {url}. Set DET_MASTER to its address, and check the connection."
        ) from None


def trial_url(master: str, experiment_id: int, trial_id: int) -> str:
    return f"{experiment_url(master, experiment_id)}/trials/{trial_id}"


def experiment_url(master: str, experiment_id: int) -> str:
    return f"{master}/det/experiments/{experiment_id}"
