# `make run` and `make test` need only Python 3.11+ and a C compiler. Each makes its own virtual environment.
PYTHON ?= python3
# Most tests wait on a daemon rather than compute, so there are more workers than cores.
WORKERS ?= 4
# Tests and benchmarks start gpuwatch hundreds of times, and would compile it at each.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-vm lint bench docs clean

run: .venv-run/ready
	@.venv-run/bin/python scripts/run.py

test: .venv-dev/ready
	.venv-dev/bin/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

# For Debian 12 on x86-64, as root. ARGS='-k slurm' runs one part.
test-vm: .venv-dev/ready
	bash .ci/install qemu-system-x86 openssh-client e2fsprogs
	.venv-dev/bin/python -m pytest tests/vm --verbose --timeout 0 --tb short $(ARGS)

lint: .venv-dev/ready node_modules/.package-lock.json
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports
	PATH="$(CURDIR)/.venv-dev/bin:$$PATH" npm run --silent check

bench: .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.overhead

docs: .venv-dev/ready
	.venv-dev/bin/python -m scripts.reference

clean:
	rm -rf .venv-run .venv-dev .venv-peer .tools .vm node_modules build dist

.venv-run/ready: TARGET = .
.venv-dev/ready: TARGET = .[test,lint]
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '$(TARGET)'
	@touch $@

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund
