import pytest
from pydantic import ValidationError

from detalign.config.base import describe
from detalign.config.on_policy import OnPolicy


@pytest.mark.parametrize("url", ["http://host:8000", "http://host:8000/", "http://host:8000/v1/"])
def test_an_address_alone_names_the_server(url):
    assert OnPolicy(server=url).server.url == "http://host:8000"


@pytest.mark.parametrize(
    "server",
    [
        "host:8000",
        "http://me:hunter2@host",
        "http://host?key=hunter2",
        "http://host:hunter2",
        {"url": "http://host", "api_key": "hunter2"},
    ],
)
def test_a_wrong_address_is_refused_and_no_key_is_repeated(server):
    with pytest.raises(ValidationError) as error:
        OnPolicy(server=server)
    message = describe(error.value, "on_policy")
    assert "VLLM_API_KEY" in message
    assert "hunter2" not in message
