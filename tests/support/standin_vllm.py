"""A stand-in for vLLM's server on loopback, which really samples from a tiny model, through transformers and PEFT.

It has the habits of vLLM 0.32 that a client can get wrong. The generation config fills in what a request leaves out,
log-probs ignore the temperature by default, the prefix cache outlives its weights, and a tied head is renewed only if
the files name it.
"""

import contextlib
import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from detalign.runtime.storage.checkpoint.weights import read_weights


class Refusal(Exception):
    pass


class StandinVllm:
    def __init__(self, folder, dtype=torch.float32, processed=False, key=None, dev_mode=True, limit=256):
        self.root, self.dtype, self.processed, self.key = str(folder), dtype, processed, key
        self.dev_mode, self.limit = dev_mode, limit
        self.requests = []
        """Each one's route and body."""
        self.before = lambda route, body: None
        """A test's hook. If it returns a status, that is the reply."""
        self.takes_weights = True
        """If not, it still says that it has."""
        self.loads = 0
        self._lock = threading.Lock()
        self.restart()

    def restart(self, folder=None):
        self.model = AutoModelForCausalLM.from_pretrained(folder or self.root, dtype=self.dtype).eval()
        self.model.lm_head.weight = torch.nn.Parameter(self.model.lm_head.weight.detach().clone())
        self.model.config.tie_word_embeddings = False
        self.adapters, self.label, self._cached = {}, "default", {}

    def sampled(self):
        """The requests for answers, without those of the checks."""
        return [body for route, body in self.requests if route == "/v1/completions" and body["stop_token_ids"]]

    def answer(self, route, body, authorization):
        with self._lock, torch.no_grad():
            self.requests.append((route, body))
            if status := self.before(route, body):
                raise Refusal(status, "as the test wanted")
            if self.key and route.startswith("/v1") and authorization != f"Bearer {self.key}":
                raise Refusal(401, f"{authorization} is not the key")
            method = getattr(self, "route" + route.replace("/", "_"), None)
            if not method or not (self.dev_mode or route.startswith("/v1") or route == "/health"):
                raise Refusal(404, "Not Found")
            return method(**body)

    def route_health(self):
        return None

    def route_v1_models(self):
        adapters = [{"id": name, "parent": "served"} for name in self.adapters]
        return {"data": [{"id": "served", "root": self.root, "max_model_len": self.limit, "parent": None}, *adapters]}

    def route_weight_info(self):
        return {"weight_version": self.label}

    def route_update_weight_version(self, new_version):
        self.label = new_version

    def route_reset_prefix_cache(self):
        return {"success": False}  # as while another client's request runs

    def route_collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        self.loads += 1
        weights = dict(read_weights(Path(kwargs["weights_path"])))
        if self.takes_weights:
            self.model = copy.deepcopy(self.model)
            self.model.load_state_dict(weights, strict=False)

    def route_v1_load_lora_adapter(self, lora_name, lora_path):
        self.loads += 1
        if lora_name in self.adapters:
            raise Refusal(400, "It has already been loaded.")
        self.adapters[lora_name] = self.model
        if self.takes_weights:
            adapted = PeftModel.from_pretrained(copy.deepcopy(self.model), lora_path, autocast_adapter_dtype=False)
            self.adapters[lora_name] = adapted.eval()

    def route_v1_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def route_v1_completions(self, model, prompt, n, max_tokens, seed, cache_salt=None, **given):
        if model not in ("served", *self.adapters):
            raise Refusal(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > self.limit:
            raise Refusal(400, "The prompt is too long.")
        weights = self._cached.setdefault((model, cache_salt), self.adapters.get(model, self.model))
        config = self.model.generation_config
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        stops = {*given["stop_token_ids"], *([] if given.get("ignore_eos") else ends)}
        top_k, temperature = given.get("top_k", config.top_k), given["temperature"]
        generator, ids, cache = torch.Generator().manual_seed(seed), torch.tensor([prompt] * n), None
        choices = [{"token_ids": [], "logprobs": {"token_logprobs": []}} for _ in range(n)]
        for _ in range(max_tokens):
            output = weights(input_ids=ids, cache=cache, use_cache=True)
            raw, cache = output.logits[:, -1].float(), output.past_key_values
            processed = _cut(raw / (temperature or 1), top_k if temperature else 1, given["top_p"])
            noise = torch.empty_like(raw).exponential_(generator=generator).log()
            ids = (processed - noise).argmax(1, keepdim=True)
            logps = (processed if self.processed else raw).log_softmax(1).gather(1, ids)
            for choice, (token,), (logp,) in zip(choices, ids.tolist(), logps.tolist(), strict=True):
                if not stops & set(choice["token_ids"]):
                    choice["token_ids"].append(token)
                    choice["logprobs"]["token_logprobs"].append(logp)
            if all(stops & set(choice["token_ids"]) for choice in choices):
                break
        return {"choices": choices}


def _cut(logits, top_k, top_p):
    if not top_k and top_p == 1:
        return logits
    ordered, order = logits.sort(1, descending=True)
    shares = ordered.softmax(1)
    dropped = (shares.cumsum(1) - shares >= top_p) | (ordered < ordered[:, [(top_k or 0) - 1]])  # ties are kept
    return logits.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        try:
            status, reply = 200, self.server.standin.answer(self.path, body, self.headers.get("authorization"))
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        except ConnectionError:  # from a test's hook, to hang up with no reply
            return
        except (OSError, RuntimeError, ValueError) as error:
            status, reply = 500, {"error": {"message": str(error)}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def standin_vllm(folder, **options):
    """Yields the stand-in, with its address as `url`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.standin = standin = StandinVllm(folder, **options)
        standin.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield standin
        finally:
            server.shutdown()
