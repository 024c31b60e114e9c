# Each target makes the environment that it needs under .venvs/.
PYTHON ?= python3
# MXNet 1.9.1 needs NumPy 1.23, which has no build for Python 3.12 or later.
MXNET_PYTHON ?= python3.11
VENVS := .venvs
BIN := $(VENVS)/test/bin

.PHONY: run test lint chaos bench stubs gpu-wheels test-gpu bench-gpu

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

bench: $(VENVS)/test/.ready $(VENVS)/mxnet/.ready $(VENVS)/peers/.ready $(VENVS)/seaweedfs/bin/weed
	$(BIN)/python benchmarks/images.py $(ARGS)
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/ragged.py
	$(BIN)/python benchmarks/own_data.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/scale.py

chaos: $(VENVS)/test/.ready
	CHAOS_FAULTS=$(or $(FAULTS),250) $(BIN)/pytest -s --timeout=0 tests/faults/test_chaos.py

# The GPU targets use $(PYTHON) and what it has: see docs/gpu.md. These wheels add the rest.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --dest .gpu-wheels --requirement requirements/gpu.txt

GPU_PATH = PYTHONPATH="$(CURDIR)/client:$(CURDIR)/server:$(abspath $(VENVS))/gpu"
$(VENVS)/gpu/.ready: requirements/gpu.txt
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement $< \
		$(if $(wildcard .gpu-wheels),--no-index --find-links .gpu-wheels)
	touch $@

test-gpu: $(VENVS)/gpu/.ready
	$(GPU_PATH) $(PYTHON) -m feedline_server doctor
	REQUIRE_GPU=1 $(GPU_PATH) $(PYTHON) -m pytest -m gpu tests/cuda
	REQUIRE_GPU=1 $(GPU_PATH) compute-sanitizer --error-exitcode 1 $(PYTHON) \
		-m pytest -m gpu tests/cuda/test_backend.py

bench-gpu: $(VENVS)/gpu/.ready
	$(GPU_PATH) $(PYTHON) benchmarks/gpu.py $(ARGS)

stubs: $(VENVS)/proto/.ready
	PATH="$(abspath $(VENVS)/proto/bin):$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=client --grpc_python_out=client --mypy_out=quiet:client \
		--mypy_grpc_out=quiet:client proto/feedline/v1/*.proto

# An S3 server for the tests, which skip without one.
$(VENVS)/seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath $(VENVS))/seaweedfs --channel conda-forge seaweedfs

$(VENVS)/mxnet/.ready: PYTHON = $(MXNET_PYTHON)
$(VENVS)/%/.ready: requirements/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@
