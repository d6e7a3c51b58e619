# uv reads .python-version and installs the project into .venv. Where uv is absent, pip installs it into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
DEV := "$(UV)" run --group dev
BOOTSTRAP := $(filter .uv/bin/uv,$(UV))

.PHONY: demo test lint benchmarks

demo: $(BOOTSTRAP)
	"$(UV)" run yomind demo --out demo --overwrite

test: $(BOOTSTRAP)
	$(DEV) pytest -q -n 2

lint: $(BOOTSTRAP)
	$(DEV) ruff check .
	$(DEV) ruff format --check .
	$(DEV) lint-imports --no-logo
	$(DEV) mypy

benchmarks: $(BOOTSTRAP)
	$(DEV) python -m benchmarks

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv
