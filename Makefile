PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
PRINT_VERSION := -c 'import sysconfig; print(sysconfig.get_python_version())' 2>/dev/null

.PHONY: demo test test-full lint stan notebooks

demo: $(VENV)/.run
	$(BIN)/pmmstan demo

test: $(VENV)/.dev
	$(BIN)/pmmstan install-stan
	$(BIN)/pytest -n 2 --dist worksteal

# Adds the tests marked slow or network.
test-full: $(VENV)/.dev
	$(BIN)/pmmstan install-stan
	$(BIN)/pytest -n 2 --dist worksteal -m ""

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stan: $(VENV)/.run
	$(BIN)/python stan/generate.py

notebooks: $(VENV)/.dev
	TQDM_DISABLE=1 $(BIN)/python notebooks/refresh.py

# An environment that is missing, broken or of another Python version is always out of date.
ifneq ($(shell $(BIN)/python $(PRINT_VERSION)),$(PYTHON_VERSION))
.PHONY: $(VENV)/pyvenv.cfg
endif

$(VENV)/pyvenv.cfg:
	$(if $(filter $(PYTHON_VERSION),$(shell $(PYTHON) $(PRINT_VERSION))),,$(error \
	  Python $(PYTHON_VERSION) was not found as '$(PYTHON)'. Install it, or set PYTHON to its path))
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/.run: $(VENV)/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
