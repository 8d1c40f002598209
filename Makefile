# Each target sets up the virtual environment that it needs. ARGS is passed on, as in
# `make demo ARGS="--data DIR"`, `make test ARGS="-k resume"` or `make bench ARGS=large`.
PYTHON ?= python3
VENV ?= .venv
# The demo has an environment of its own, so that trying Feedline doesn't download torch.
DEMO_VENV ?= .venv-demo
BENCH_VENV ?= .venv-bench
DOCS_VENV ?= .venv-docs

ENVIRONMENTS := $(sort $(VENV) $(DEMO_VENV) $(BENCH_VENV) $(DOCS_VENV))
SOURCE_FOLDERS := cli loader protocol workers
PYTEST := $(VENV)/bin/pytest --numprocesses 3 --dist worksteal

# Tests and benchmarks start hundreds of interpreters, each of which would compile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs bench bench-table bench-gpu bench-scale bench-sweep soak always
# Two runs of pip must not write to one environment or link tree at once.
.NOTPARALLEL:

demo: $(DEMO_VENV)/.linked
	$(DEMO_VENV)/bin/feedline demo $(ARGS)

test: $(VENV)/.requirements $(VENV)/.linked
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.requirements $(VENV)/.linked $(VENV)/.models
	$(PYTEST) $(ARGS)

lint: $(VENV)/.requirements $(VENV)/.linked
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p feedline

docs: $(DOCS_VENV)/.generator
	$(DOCS_VENV)/bin/python docs/site/build.py

bench: $(BENCH_VENV)/.peers $(BENCH_VENV)/.linked
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

bench-table: $(BENCH_VENV)/.peers $(BENCH_VENV)/.linked
	$(BENCH_VENV)/bin/python -m benchmarks.standings $(ARGS)

bench-gpu: $(BENCH_VENV)/.peers $(BENCH_VENV)/.linked
	$(BENCH_VENV)/bin/python -m benchmarks.gpu $(ARGS)

bench-scale: $(DEMO_VENV)/.linked
	$(DEMO_VENV)/bin/python -m benchmarks.scale

bench-sweep: $(VENV)/.requirements $(VENV)/.linked
	$(VENV)/bin/python -m benchmarks.sweep $(ARGS)

soak: $(DEMO_VENV)/.linked $(VENV)/.linked
	$(DEMO_VENV)/bin/python tests/support/soak.py $(ARGS)
	$(DEMO_VENV)/bin/python tests/support/soak.py --share $(ARGS)
	$(DEMO_VENV)/bin/python tests/support/soak.py --overlap $(ARGS)
	$(VENV)/bin/python tests/support/soak.py --save $(ARGS)

$(ENVIRONMENTS:=/bin/pip): %/bin/pip:
	$(PYTHON) -m venv $*

$(VENV)/.requirements: requirements-dev.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --disable-pip-version-check -r requirements-dev.txt
	@touch $@

$(VENV)/.models: tests/support/download_models.py | $(VENV)/.requirements
	$(VENV)/bin/python $<
	@touch $@

$(DOCS_VENV)/.generator: requirements-docs.txt | $(DOCS_VENV)/bin/pip
	$(DOCS_VENV)/bin/pip install --disable-pip-version-check -r requirements-docs.txt
	@touch $@

$(BENCH_VENV)/.peers: requirements-bench.txt requirements-bench-no-deps.txt | $(BENCH_VENV)/bin/pip
	$(BENCH_VENV)/bin/pip install --disable-pip-version-check -r requirements-bench.txt
	$(BENCH_VENV)/bin/pip install --disable-pip-version-check --no-deps -r requirements-bench-no-deps.txt
	@touch $@

# A strict editable install links each source file into one tree under build/, where mypy and
# editors see the four folders as one package. Edits show at once; a new file needs a new link.
$(ENVIRONMENTS:=/.linked): %/.linked: pyproject.toml build/sources.txt | %/bin/pip
	$*/bin/pip install --disable-pip-version-check --quiet -e . --config-settings editable_mode=strict
	@touch $@

# Rewritten only when the list changes, or when build/ and the links in it have been deleted.
build/sources.txt: always
	@mkdir -p build
	@find $(SOURCE_FOLDERS) -type f -not -path '*/__pycache__/*' -not -name '.*' | LC_ALL=C sort > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi
