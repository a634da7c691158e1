PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/.installed
DEV_READY = $(VENV)/.installed-dev

.PHONY: run demo test test-system test-host test-gpu test-postgresql test-wheel lint lock

run: $(READY)
	@exec $(BIN)/python manage.py up --local-agent $(ARGS)

demo: $(READY)
	@exec $(BIN)/python manage.py demo $(ARGS)

# The everyday tests, with the whole story across real processes among them. On two cores, the
# third worker uses the time in which another waits.
test: $(DEV_READY)
	$(BIN)/python -m pytest -m "not system and not host" --numprocesses 3 --dist worksteal $(ARGS)

# The tests with real servers. They mostly wait, so more workers than cores still pay.
test-system: $(DEV_READY)
	$(BIN)/python -m pytest -m system --numprocesses 4 --dist loadfile $(ARGS)

# Each worker has its own emulated machine, with systemd and only cgroup v2.
test-host: $(DEV_READY)
	$(BIN)/python -m pytest -m host tests/host --numprocesses 2 --dist loadgroup $(ARGS)

# On this machine's own NVIDIA cards, which must be idle. CI has none, and does not run this.
test-gpu: $(DEV_READY)
	$(BIN)/python -m pytest tests/real_gpu $(ARGS)

# The tests that use Django's database, on a throwaway PostgreSQL for each worker. Those in a browser
# are about the browser, and only test-system has them.
test-postgresql: $(DEV_READY)
	TEST_DATABASE=postgresql $(BIN)/python -m pytest -p tests.database_only \
		--numprocesses 3 --dist loadfile $(ARGS)

# The story and the demo, from a wheel installed outside the checkout.
test-wheel: $(DEV_READY)
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$scratch" .; \
	$(BIN)/python -m venv "$$scratch/venv"; \
	"$$scratch/venv/bin/pip" install --quiet --constraint requirements.txt "$$scratch"/*.whl; \
	TEST_INSTALLED="$$scratch/venv/bin/gpuledger" $(BIN)/python -m pytest \
		tests/story/test_story.py tests/story/test_demo.py -k "not scaled_out" $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	DJANGO_SETTINGS_MODULE=tests.settings $(BIN)/python manage.py makemigrations --check --dry-run

# The product's dependencies get the same versions in both files.
COMPILE = $(BIN)/uv pip compile pyproject.toml --universal --python-version 3.11 \
	--no-annotate --custom-compile-command "make lock" --quiet
lock: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet uv
	$(COMPILE) --extra dev -o requirements-dev.txt
	$(COMPILE) --constraint requirements-dev.txt -o requirements.txt

export PIP_DISABLE_PIP_VERSION_CHECK = 1

$(READY): requirements.txt | $(BIN)/pip
	@echo "Installing the dependencies into $(VENV)..."
	@$(BIN)/python -m pip install --quiet --requirement requirements.txt
	@touch $@

$(DEV_READY): requirements-dev.txt | $(BIN)/pip
	@echo "Installing the dependencies and the test tools into $(VENV)..."
	@$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	@touch $@ $(READY)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "gpuledger needs Python 3.11 or later, and $(PYTHON) is" \
			"$$($(PYTHON) --version 2>/dev/null || echo not one)." \
			"Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
		exit 1; }
	@$(PYTHON) -m venv $(VENV)
