"""A vLLM server as a generator. It runs in an environment of its own, so nothing here imports vLLM."""
