VENV ?= .venv
PYTHON ?= python3
SEEDS ?= 3
NODE_CLIENTS := $(VENV)/node/node_modules/express

# RABBITMQ=4.3 uses that version, from Debian, in place of the system's.
ifdef RABBITMQ
BROKER := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/sacctl/rabbitmq-$(RABBITMQ)
PATH := $(BROKER)/bin:$(PATH)
endif
# Or each test process would compile all the tests again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: setup demo test test-long test-tools lint lint-examples docs completions bench soak mutants migrations frameworks picture

setup: $(VENV)/installed
ifdef RABBITMQ
	scripts/fetch-rabbitmq '$(RABBITMQ)' '$(BROKER)'
else
	scripts/install-packages rabbitmq-server
endif

$(VENV)/installed: pyproject.toml
	scripts/install-packages python3-venv
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	$(VENV)/bin/python -m compileall -q sacctl
	touch $@

# The tests use Node for a consumer to drill, a service, AMQP 1.0 and the stream protocol.
$(NODE_CLIENTS): | $(VENV)/installed
	scripts/install-packages npm
	npm install --silent --prefix $(VENV)/node amqplib@0.10 express@5 rhea@3 rabbitmq-stream-js-client@1

demo: setup
	sacctl sandbox -- sh -c 'examples/failover.sh && sacctl drill'

# TESTS narrows a run: make test TESTS=tests/unit
# The tests on a broker mostly wait, so there are more processes than cores.
test: MARKED ?= quick
test: PROCESSES ?= 4
test-long: MARKED ?= not quick
test-long: PROCESSES ?= 8
test-long: test-tools
test test-long: setup
	python -m compileall -q sacctl
	pytest --numprocesses $(PROCESSES) --dist loadgroup --no-loadscope-reorder -m '$(MARKED)' $(TESTS)

test-tools: $(NODE_CLIENTS)
	scripts/install-packages zsh fish jq logrotate postgresql prometheus

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

lint-examples: $(VENV)/installed
	scripts/install-packages systemd
	scripts/lint-examples

docs: $(VENV)/installed
	python scripts/command_pages.py

completions: $(VENV)/installed
	scripts/completions completions

# ONLY chooses rows, and NODES=3 uses a cluster: make bench ONLY=on-call NODES=3
bench: setup
	scripts/install-packages amqp-tools
	sacctl sandbox --nodes $(or $(NODES),1) -- python benchmarks/bench.py $(ONLY)

# BROKERS lists folders that each hold a rabbitmq-server. The default is the one on PATH.
# FAULTS is how many there are in all, 3,000 by default.
soak: setup
	python benchmarks/soak.py $(BROKERS)

# SEEDS and ONLY narrow the run: make mutants SEEDS=1 ONLY=guardian
mutants: setup
	python benchmarks/mutants.py --seeds $(SEEDS) $(ONLY)

# NODES=1 uses a single node.
migrations: setup
	MIGRATIONS=100 pytest --capture no tests/integration/lifecycle/test_migrate_live.py

frameworks: setup
	python scripts/drill_frameworks.py $(BROKERS)

picture: setup
	sacctl sandbox -- python scripts/picture.py docs/status.svg
