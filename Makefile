PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST_ON_ALL_CORES := $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: install demo test test-slow test-live servers lint format docs screenshots benchmark benchmark-bad-input benchmark-dumps benchmark-slow-jobs benchmark-suspects benchmark-dashboard benchmark-sweep benchmark-leads pins

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q attribution rules blueprint dashboard api cli
	touch $@

demo: install
	$(BIN)/attribution demo

test: install
	$(PYTEST_ON_ALL_CORES) -m 'not live and not slow'

test-slow: install
	$(PYTEST_ON_ALL_CORES) -m 'slow and not live'

# Needs root on Debian 12, and micromamba. It starts each server on loopback, and stops it again.
test-live: install servers
	$(BIN)/pytest -m live

servers:
	PYTHON=$(PYTHON) tests/live/install-servers

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: install
	$(BIN)/attribution rules list --markdown > docs/reference/rule-catalog.md
	RENEW=1 $(BIN)/pytest tests/api/test_api.py -k openapi_document

# Needs Chromium.
screenshots: install
	$(BIN)/python docs/images/renew.py

benchmark: install
	$(BIN)/python benchmarks/speed.py

benchmark-bad-input: install
	$(BIN)/python benchmarks/bad_input.py

benchmark-dumps: install
	$(BIN)/python benchmarks/dumps.py

benchmark-slow-jobs: install
	$(BIN)/python benchmarks/slow_jobs.py

benchmark-suspects: install
	for plan in planted equal crasher; do $(BIN)/python benchmarks/suspects.py $$plan --first-seed 2000 --seeds 40 || exit; done

benchmark-dashboard: install
	$(BIN)/python benchmarks/dashboard.py

benchmark-sweep: install servers
	$(BIN)/python benchmarks/sweep.py

CASES ?= ../shared/data/whole-logs ../shared/cases/gpu
benchmark-leads: install
	$(BIN)/python benchmarks/leads.py $(CASES)

# Needs uv.
pins:
	head -n 1 requirements.txt > requirements.new
	uv pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 --no-header --no-annotate >> requirements.new
	mv requirements.new requirements.txt
