PYTHON ?= python3

.PHONY: demo quick test lint wheels pieces

demo: .venv/.installed
	.venv/bin/dccl demo
	@echo "To have dccl on your PATH: source .venv/bin/activate"

quick: .venv/.installed-dev
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test: .venv/.installed-dev
	.venv/bin/pytest --numprocesses 2 --dist worksteal

lint: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

wheels: | .venv/bin/pip
	.venv/bin/python -m benchmarks.gpu.wheels

pieces: .venv/.installed
	.venv/bin/python -m benchmarks.gpu.pack

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install --editable '.[dev]'
	touch $@ .venv/.installed
