# Each target makes the environment that it needs under .venvs/.
PYTHON ?= python3
# MXNet 1.9.1 needs NumPy 1.23, which has no build for Python 3.12 or later.
MXNET_PYTHON ?= python3.11
VENVS := .venvs
BIN := $(VENVS)/test/bin
# Tests and benchmarks start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-gluon test-all test-installs test-deploy coverage image lint chaos \
	docs bench bench-tiny stubs gpu-wheels test-gpu bench-gpu rehearse-gpu

run: $(VENVS)/run/.ready
	@$(VENVS)/run/bin/python examples/stream.py $(if $(DATA),"$(DATA)")

# Tests spend much of their time waiting for other processes, so two cores keep three busy.
TOGETHER := --numprocesses 3 --dist worksteal
QUICK := -m "not slow and not alone"

test: $(VENVS)/test/.compiled
	$(BIN)/pytest $(or $(ARGS),$(QUICK) $(TOGETHER))

test-slow: $(VENVS)/test/.compiled
	$(BIN)/pytest -m "slow and not alone" $(TOGETHER)
	$(BIN)/pytest -m alone

test-gluon: $(VENVS)/test/.compiled $(VENVS)/mxnet/.ready
	$(VENVS)/mxnet/bin/pytest tests/gluon

test-all: test test-slow test-gluon

# The lines that `make test` runs, and then those that `make test-all` does. Measuring adds a thread
# to each process, which fails the tests that count them, so failures are ignored.
coverage: export MEASURED := $(CURDIR)
coverage: export COVERAGE_RCFILE := $(CURDIR)/tests/coverage.ini
coverage: export PYTHONPATH := $(CURDIR)/tests
coverage: $(VENVS)/test/.compiled
	$(BIN)/coverage erase
	for tests in test 'test-slow test-gluon'; do \
		COVERAGE_PROCESS_START=$$COVERAGE_RCFILE $(MAKE) -i $$tests; \
		$(BIN)/coverage combine --quiet --append; $(BIN)/coverage report | tail -1; \
	done

# The lowest versions that pyproject.toml allows, and the latest on conda-forge's Python 3.12.
test-installs: test-on-oldest test-on-newest
PROGRAMS_oldest := python=3.10 uv
PROGRAMS_newest := python=3.12 uv
RESOLUTION_oldest := lowest-direct
RESOLUTION_newest := highest
# None of these needs a framework.
WITHOUT_TORCH := $(addprefix tests/,chat cli codecs/test_decoding.py coordinator loader/test_bad_samples.py \
	loader/test_epochs.py loader/test_verdicts.py media pipeline process released sources/test_formats.py \
	sources/test_choosing.py sources/test_recordio.py sources/test_spreadsheets.py \
	sources/test_tables.py sources/test_tars.py sources/test_text_lines.py storage/test_index.py \
	storage/test_object_faults.py text tools worker)

.PRECIOUS: $(VENVS)/%/.installed $(VENVS)/%/.ready
$(VENVS)/%/.compiled: export UV_PYTHON = $(@D)/bin/python
$(VENVS)/oldest/.compiled $(VENVS)/newest/.compiled: $(VENVS)/%/.compiled: $(VENVS)/%/.installed pyproject.toml
	$(@D)/bin/uv pip install --quiet --resolution $(RESOLUTION_$*) -e '.[server,audio,azure,etcd,gcs,hub,s3,table,text,tiff,video]'
	$(@D)/bin/uv pip install --quiet hypothesis pytest pytest-timeout trustme webdataset
	$(@D)/bin/python -m feedline_server.engine.warm
	touch $@

test-on-%: $(VENVS)/%/.compiled
	$(<D)/bin/python -m pytest --quiet $(QUICK) $(WITHOUT_TORCH)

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

# The manual and the reference, as a site in build/site. A broken link or docstring fails it.
docs: $(VENVS)/docs/.ready
	$(VENVS)/docs/bin/mkdocs build --strict

bench: $(VENVS)/test/.ready $(VENVS)/mxnet/.ready $(VENVS)/peers/.ready \
		$(VENVS)/etcd/.installed $(VENVS)/ffmpeg/.installed $(VENVS)/ultralytics/.ready
	rm -f build/ratios.jsonl
	$(BIN)/python benchmarks/images.py $(ARGS)
	$(BIN)/python benchmarks/recipes.py
	$(BIN)/python benchmarks/instances.py
	$(BIN)/python benchmarks/yolo.py
	$(BIN)/python benchmarks/text.py
	$(BIN)/python benchmarks/media.py
	$(BIN)/python benchmarks/spans.py
	$(BIN)/python benchmarks/pixels.py
	$(BIN)/python benchmarks/gpu_host.py
	$(BIN)/python benchmarks/reuse.py
	$(BIN)/python benchmarks/start.py
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/ragged.py
	$(BIN)/python benchmarks/rasters.py
	$(BIN)/python benchmarks/lists.py
	$(BIN)/python benchmarks/choices.py
	$(BIN)/python benchmarks/adapters.py
	$(VENVS)/mxnet/bin/python benchmarks/adapters.py
	$(BIN)/python benchmarks/finetune.py
	$(BIN)/python benchmarks/own_data.py
	$(BIN)/python benchmarks/swap.py
	$(BIN)/python benchmarks/large.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python benchmarks/chat.py
	$(BIN)/python benchmarks/buckets.py
	$(BIN)/python benchmarks/crowd.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/survey.py

# Each benchmark once, on made-up data. It leaves out the peers that `make bench` has not installed.
bench-tiny: $(VENVS)/test/.compiled
	$(BIN)/python benchmarks/tiny.py $(ARGS)

chaos: $(VENVS)/test/.ready
	CHAOS_FAULTS=$(or $(FAULTS),2000) $(BIN)/pytest -rP --show-capture=stdout --timeout=0 \
		--numprocesses $(or $(JOBS),4) tests/faults/test_chaos.py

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
	REQUIRE_GPU=1 $(PYTHON) -m pytest -m gpu tests/kernels/cuda $(ARGS)

bench-gpu: $(VENVS)/gpu/.ready
	$(PYTHON) -m feedline_server doctor
	$(PYTHON) benchmarks/gpu.py $(ARGS)

rehearse-gpu: $(VENVS)/test/.ready
	tests/stand_in/rehearse $(abspath $(BIN))/python

stubs: $(VENVS)/proto/.ready
	PATH="$(abspath $(VENVS)/proto/bin):$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=client --grpc_python_out=client --mypy_out=quiet:client \
		--mypy_grpc_out=quiet:client proto/feedline/v1/*.proto

# Programs from conda-forge. The tests skip what needs the first two if they are absent.
PROGRAMS_seaweedfs := seaweedfs
PROGRAMS_etcd := etcd
PROGRAMS_cluster := kubernetes-server kubernetes-client kubernetes-helm docker-compose prometheus
PROGRAMS_ffmpeg := ffmpeg
PROGRAMS_buildah := buildah
$(VENVS)/%/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge $(PROGRAMS_$*)
	touch $@

# Azure's emulator, from npm. It needs a later Node.js than most systems have.
PROGRAMS_azurite := 'nodejs>=22'
$(VENVS)/azurite/bin/azurite-blob: | $(VENVS)/azurite/.installed
	PATH="$(abspath $(@D)):$$PATH" npm install --global --prefix $(abspath $(@D)/..) --silent \
		--ignore-scripts azurite@3.37.0

$(VENVS)/test/.compiled: $(VENVS)/test/.ready
	$(BIN)/python -m feedline_server.engine.warm
	touch $@

# A peer for benchmarks/yolo.py, which runs it with the test environment's torch and OpenCV.
$(VENVS)/ultralytics/.ready: | $(VENVS)/test/.ready
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $(@D) ultralytics
	touch $@

$(VENVS)/mxnet/.ready: PYTHON = $(MXNET_PYTHON)
# Few of the frameworks' modules are ever imported, and Python compiles those as it meets them.
$(VENVS)/%/.ready: requirements/%.txt pyproject.toml
	@echo "Installing $< into $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	@touch $@
