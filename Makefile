PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
# Where torch sees an NVIDIA card, this prints the extra for its CUDA, which brings the quantised kernels.
CARD_EXTRA := $(BIN)/python -c 'import torch; torch.version.cuda and torch.cuda.is_available() and print("cu" + torch.version.cuda[:2])'
INSTALL_FOR_CARD := extra=$$($(CARD_EXTRA)); test -z "$$extra" || $(INSTALL) --editable ".[$$extra]" \
	|| echo "Going on without the $$extra extra, so quantised models will be slower." >&2

.PHONY: serve test lint constraints

# MODEL_ID and every other setting come from the environment: `make serve MODEL_ID=… PORT=…`.
serve: .venv/serve.stamp
	exec $(BIN)/llm-runner serve

# Two processes share the cores, so their idle threads must sleep.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Record the versions in .venv. Without its `+cpu` suffix, torch's pin fits the CUDA build too.
constraints:
	{ echo '# The tested versions. `make constraints` writes this file from .venv.'; \
	  $(BIN)/python -m pip freeze --all --exclude pip --exclude-editable | sed 's/+.*//'; } > constraints.txt

# The stamps are written last, so an interrupted set-up is done again.
.venv/serve.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@$(INSTALL_FOR_CARD)
	touch $@

.venv/test.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[test]'
	@$(INSTALL_FOR_CARD)
	touch .venv/serve.stamp $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
