# Each target makes the environment that it needs under .venvs/.
PYTHON ?= python3
# MXNet 1.9.1 needs NumPy 1.23, which has no build for Python 3.12 or later.
MXNET_PYTHON ?= python3.11
VENVS := .venvs
BIN := $(VENVS)/test/bin
# Tests and benchmarks start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-deploy image lint chaos bench stubs gpu-wheels test-gpu bench-gpu

run: $(VENVS)/run/.ready
	$(VENVS)/run/bin/python examples/stream.py $(if $(DATA),"$(DATA)")

test: $(VENVS)/test/.ready $(VENVS)/mxnet/.ready
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest -m "not alone" --numprocesses auto --maxprocesses 4 --dist worksteal
	$(BIN)/pytest -m alone
endif
	$(VENVS)/mxnet/bin/pytest tests/gluon

# Needs root, iproute2 and dnsmasq, for hosts in network namespaces.
test-deploy: $(VENVS)/test/.ready $(VENVS)/etcd/.installed $(VENVS)/cluster/.installed
	$(BIN)/pytest tests/deploy/test_manifests.py tests/deploy/test_hosts.py $(ARGS)

# Needs root, netavark, and debootstrap or a BASE to pull. TARGET=cuda builds the other image.
image: $(VENVS)/test/.ready $(VENVS)/buildah/.installed
	PYTHON=$(BIN)/python deploy/image/build $(or $(TARGET),cpu)
	IMAGE=feedline:$(or $(TARGET),cpu) $(BIN)/pytest tests/deploy/test_image.py

lint: $(VENVS)/test/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENVS)/test/.ready $(VENVS)/mxnet/.ready $(VENVS)/peers/.ready \
		$(VENVS)/seaweedfs/.installed $(VENVS)/etcd/.installed $(VENVS)/ffmpeg/.installed
	$(BIN)/python benchmarks/images.py $(ARGS)
	$(BIN)/python benchmarks/pixels.py
	$(BIN)/python benchmarks/reuse.py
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

# Programs from conda-forge. `make test` skips what needs the first two if they are absent.
PROGRAMS_seaweedfs := seaweedfs
PROGRAMS_etcd := etcd
PROGRAMS_cluster := kubernetes-server kubernetes-client kubernetes-helm docker-compose prometheus
PROGRAMS_ffmpeg := ffmpeg
PROGRAMS_buildah := buildah
$(VENVS)/%/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge $(PROGRAMS_$*)
	touch $@

$(VENVS)/mxnet/.ready: PYTHON = $(MXNET_PYTHON)
$(VENVS)/%/.ready: requirements/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@
