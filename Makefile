VENV ?= .venv
PYTHON ?= python3
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: setup demo test lint completions bench soak picture

setup:
	scripts/install-packages rabbitmq-server python3-venv
	$(MAKE) $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	$(VENV)/bin/python -m compileall -q sacctl
	touch $@

demo: $(VENV)/installed
	sacctl sandbox -- sh -c 'examples/failover.sh && sacctl drill'

# TESTS narrows the run: make test TESTS=tests/unit
test: $(VENV)/installed
	scripts/install-packages rabbitmq-server zsh fish
	pytest --numprocesses 4 --dist loadfile $(TESTS)

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

completions: $(VENV)/installed
	scripts/completions completions

bench: $(VENV)/installed
	scripts/install-packages rabbitmq-server amqp-tools
	sacctl sandbox -- python benchmarks/bench.py $(ONLY)

# BROKERS lists folders that each hold a rabbitmq-server. The default is the one on PATH.
soak: $(VENV)/installed
	python benchmarks/soak.py $(BROKERS)

picture: $(VENV)/installed
	sacctl sandbox -- python scripts/picture.py docs/status.svg
