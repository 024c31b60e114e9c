# Each target makes the environment that it needs under .venvs/.
PYTHON ?= python3
# MXNet 1.9.1 needs NumPy 1.23, which has no build for Python 3.12 or later.
MXNET_PYTHON ?= python3.11
VENVS := .venvs
BIN := $(VENVS)/test/bin

.PHONY: run test lint stubs bench

run: $(VENVS)/run/.ready
	$(VENVS)/run/bin/python examples/stream.py $(if $(DATA),"$(DATA)")

test: $(VENVS)/test/.ready $(VENVS)/mxnet/.ready
	$(BIN)/pytest $(ARGS)
	$(VENVS)/mxnet/bin/pytest tests/gluon

lint: $(VENVS)/test/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENVS)/test/.ready $(VENVS)/mxnet/.ready $(VENVS)/peers/.ready
	$(BIN)/python benchmarks/images.py $(ARGS)

stubs: $(VENVS)/proto/.ready
	PATH="$(abspath $(VENVS)/proto/bin):$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=client --grpc_python_out=client --mypy_out=quiet:client \
		--mypy_grpc_out=quiet:client proto/feedline/v1/*.proto

$(VENVS)/mxnet/.ready: PYTHON = $(MXNET_PYTHON)
$(VENVS)/%/.ready: requirements/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@
