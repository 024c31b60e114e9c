# Each target makes the environment that it needs under .venvs/.
PYTHON ?= python3
# MXNet 1.9.1 needs NumPy 1.23, which has no build for Python 3.12 or later.
MXNET_PYTHON ?= python3.11
VENVS := .venvs
BIN := $(VENVS)/test/bin
# Tests and benchmarks start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-deploy image lint chaos bench stubs gpu-wheels test-gpu bench-gpu rehearse-gpu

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
		$(VENVS)/etcd/.installed $(VENVS)/ffmpeg/.installed
	$(BIN)/python benchmarks/images.py $(ARGS)
	$(BIN)/python benchmarks/pixels.py
	$(BIN)/python benchmarks/gpu_host.py
	$(BIN)/python benchmarks/reuse.py
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/ragged.py
	$(BIN)/python benchmarks/own_data.py
	$(BIN)/python benchmarks/object_store.py
	$(BIN)/python benchmarks/crowd.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/scale.py

chaos: $(VENVS)/test/.ready
	CHAOS_FAULTS=$(or $(FAULTS),250) $(BIN)/pytest -s --timeout=0 tests/faults/test_chaos.py

# The GPU targets use $(PYTHON) and what it has: see docs/gpu.md. These wheels add the rest.
GPU_PYTHON_VERSION ?= 3.12
GPU_PROCESSOR ?= x86_64
gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .gpu-wheels \
		--implementation cp --python-version $(GPU_PYTHON_VERSION) \
		$(foreach n,_2_28 _2_27 _2_17 2014 _2_12,--platform manylinux$(n)_$(GPU_PROCESSOR)) \
		--requirement requirements/gpu.txt

$(VENVS)/gpu/.ready: $(wildcard .gpu-wheels/*.whl)
	rm -rf $(@D) && mkdir -p $(@D)
	$(if $^,$(PYTHON) -m pip install --quiet --no-deps --no-index --target $(@D) $^)
	touch $@

test-gpu bench-gpu: export PYTHONPATH := $(CURDIR)/client:$(CURDIR)/server:$(abspath \
	$(VENVS))/gpu$(if $(PYTHONPATH),:$(PYTHONPATH))

test-gpu: $(VENVS)/gpu/.ready
	$(PYTHON) -m feedline_server doctor
	REQUIRE_GPU=1 $(PYTHON) -m pytest -m gpu tests/cuda $(ARGS)

bench-gpu: $(VENVS)/gpu/.ready
	$(PYTHON) -m feedline_server doctor
	$(PYTHON) benchmarks/gpu.py $(ARGS)

rehearse-gpu: $(VENVS)/test/.ready
	tests/stand_in/rehearse $(abspath $(BIN))/python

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
