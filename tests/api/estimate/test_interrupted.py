"""An estimate that is stopped leaves nothing behind."""

import os
import signal
import threading
from pathlib import Path

import pytest

import detalign
from tests.support.data import pairs, write_rows
from tests.support.judging import LETTERS
from tests.support.models import save_tiny_model
from tests.support.runs import write_experiment
from tests.support.standin_vllm import standin_vllm


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, None])
def test_ctrl_c_leaves_no_adapter_on_a_server_and_no_weights_on_disk(tmp_path, lora, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, data = save_tiny_model(tmp_path / "model", tokenizer_name=None), write_rows(tmp_path / "p.jsonl", pairs(40))

    def interrupt(route, body):
        if body and body.get("stop_token_ids"):
            server.before = lambda route, body: None
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with standin_vllm(model) as server:
        server.before = interrupt
        on_policy = {"answers": 2, "max_new_tokens": 4, "server": server.url}
        values = {"model_name": model, "datasets": [data], "judge": LETTERS, "lora": lora, "on_policy": on_policy}
        with pytest.raises(KeyboardInterrupt):
            detalign.estimate(write_experiment(tmp_path / "e.yaml", values, "dpo"), output=tmp_path)
    left = list(Path(os.environ["DETALIGN_CACHE"]).rglob("*.safetensors"))
    assert (server.loads, list(server.adapters), left) == (1, [], [])
