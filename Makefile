PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-matrix chaos clean

demo: .venv/.package
	@$(BIN)/sendoff demo

# Most tests wait for processes and servers, so there are more runners than cores.
test: .venv/.test
	$(BIN)/pytest --numprocesses 3 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench .venv/node
	$(BIN)/python -m benchmarks $(ARGS)

bench-matrix: .venv/.bench
	$(BIN)/python -m benchmarks.matrix $(ARGS)

chaos: .venv/.test
	$(BIN)/python -m chaos $(ARGS)

clean:
	rm -rf .venv dist .*_cache .hypothesis

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/node: | .venv/.package
	npm install --silent --no-package-lock --prefix $@ graphile-worker

.venv/.test .venv/.lint .venv/.bench: .venv/.%: .venv/.package
	$(BIN)/pip install --quiet --editable '.[postgres,rabbitmq,files,hub,dashboard,metrics,reload]' --group $*
	@touch $@
