PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SERVERS := .venv/servers

.PHONY: install llama.cpp minio demo test test-slow test-oldest lint

install: $(INSTALLED)

# uv installs these gigabytes several times faster than pip does. It compiles all but our own source.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q src checkpoints_util
	touch $@

# Tests open exported models with these, which therefore lie beside the environment and not in it.
$(SERVERS)/transformers4: | $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps --target $@ \
		transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2

# The oldest versions that pyproject.toml allows, where constraints.txt has later ones.
# This torch comes with its Triton, and uses the environment's CUDA libraries.
$(SERVERS)/oldest: | $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ torch==2.11.0 triton==3.6.0 \
		filelock==4.0.0 huggingface-hub==2.4.0 numpy==2.0.2 pathspec==1.0.0 platformdirs==4.0.0 plotly==7.0.0 \
		psutil==7.0.0 tensorboard==2.20.0 torchvision==0.26.0

# Later builds of this package lack convert_hf_to_gguf.py.
$(SERVERS)/llama.cpp: | $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(SERVERS)/gguf \
		gguf==0.19.0 sentencepiece==0.2.3
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge 'llama.cpp=8646=cpu*'

llama.cpp: $(SERVERS)/llama.cpp

# An S3 server for the tests of checkpoint storage.
$(SERVERS)/minio: | $(INSTALLED)
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge minio-server=2025.01.20.14.49.07

minio: $(SERVERS)/minio

demo: install
	$(BIN)/detalign run experiments/quickstart.yaml --output runs/demo

# SUITE=all adds the slow tests. In one session the two share imports, models and finished runs.
test: install $(SERVERS)/transformers4
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(if $(filter all,$(SUITE)),,-m "not slow")

test-slow: install $(SERVERS)/transformers4 test-oldest
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

# The first process that imports a module of these compiles it for the others.
# Two of them lack the pytest plugins that their later versions announce.
OLDEST := PYTHONPATH=$(abspath $(SERVERS))/oldest PYTHONDONTWRITEBYTECODE=
test-oldest: install $(SERVERS)/oldest
	$(OLDEST) $(BIN)/python -c 'import torch; assert torch.__version__ < "2.12"'
	$(OLDEST) $(BIN)/pytest -p no:platformdirs -p no:huggingface_hub -m "not slow" \
		tests/training/trial/test_sharding.py tests/models/test_attention.py tests/models/test_flex.py \
		tests/models/test_fake_cuda.py tests/common/test_private_api.py \
		tests/data/read tests/reports/test_page.py tests/runtime/storage/test_cache.py tests/experiment/test_check.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
