# The front door. CMake does the building; tools/install-deps installs what deps/ lists.

PREFIX ?= /usr/local
PYTHON := build/deps/venv/bin/python
# Looked up by the shell, after tools/install-deps has had its chance to install it.
LAUNCHER = "$$(command -v ccache)"
# So that the wheel reuses what was compiled here, though it has its own directory and LC_CTYPE.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_SLOPPINESS := locale

.PHONY: test-gpu gpu-bundle test-gpu-bundle test-upgrade released-build
.PHONY: check test-asan test-tsan coverage
.PHONY: frameworks test-engines test-sweeps aarch64 test-aarch64
.PHONY: test-slurm-24.11 test-image test-kernel
.PHONY: all build-tests demo test test-torchrun lint bench install package clean

all:
	@tools/install-deps build
	@test -e build/build.ninja || cmake -S . -B build -G Ninja -DCMAKE_CXX_COMPILER_LAUNCHER=$(LAUNCHER)
	@cmake --build build

build-tests:
	@tools/install-deps build package test
	@tools/unpack-suites
	@cmake --preset default -DCMAKE_CXX_COMPILER_LAUNCHER=$(LAUNCHER) >/dev/null
	@cmake --build build

# build/frameworks/bin/python, whose PyTorch runs on the simulator. See docs/guides/frameworks.md.
frameworks: all
	@command -v micromamba >/dev/null || { echo "NVIDIA's headers need micromamba on PATH"; exit 1; }
	@tools/install-deps frameworks
	@cmake -S . -B build >/dev/null
	@cmake --build build --target frameworks

demo: all
	@tools/demo

# The quick part of `make test`: no clusters, packages or frameworks, and none of the long ordeals.
QUICK := $(addprefix tests/,agent capi doctor pace quota repository tools) \
  $(patsubst %,--ignore-glob='*/test_%.py',cold_start failed_calls machine mps_health ordeals real_driver stress)
check: build-tests
	MODEL_SEEDS=1-4 ctest --preset default --parallel 2
	$(PYTHON) -m pytest -n 8 $(QUICK)

test: build-tests released-build $(if $(shell command -v micromamba),frameworks)
	ctest --preset default --parallel 2
	$(PYTHON) -m pytest -n 7
	@if command -v micromamba >/dev/null; then $(MAKE) --no-print-directory test-gpu-bundle; fi

# Real vLLM and llama.cpp in a slice of a simulated GPU: too much for CI.
test-engines: build-tests frameworks
	@CONDA_OVERRIDE_CUDA=13.0 tools/install-deps engines
	@cmake --build build --target engines
	$(PYTHON) -m pytest tests/frameworks/engines.py

# The sweep guide with real Optuna, Dask and Ray: too much for CI.
test-sweeps: build-tests
	$(PYTHON) -m venv build/deps/sweeps
	build/deps/sweeps/bin/pip install --quiet --requirement deps/sweeps.requirements
	$(PYTHON) -m pytest tests/guides/sweep_libraries.py

# The Slurm tests on Debian 13's Slurm. `make test` runs them on Debian 12's, which is 22.05.
test-slurm-24.11: build-tests
	@tools/unpack-suites deps/slurm-24.11.suites
	TEST_SLURM_RELEASE=24.11 $(PYTHON) -m pytest -n 3 tests/slurm tests/hardware/test_front_ends.py

# The driver's cap on a kernel that has the misc controller, under systemd, in an emulated machine.
test-kernel: build-tests
	@tools/install-deps kernel
	@tools/unpack-suites deps/kernel.suites
	tests/kernel/run --tb=short tests/kernel/under_systemd.py tests/hardware/test_driver_cap.py

# Every step of deploy/Dockerfile, with buildah and no registry. It needs root: too much for CI.
test-image: all
	@tools/install-deps image
	tests/containers/build-image

# Jobs and clients of the released commit, under today's programs. `make test` runs these too.
test-upgrade: build-tests released-build
	$(PYTHON) -m pytest -n 3 tests/upgrade

released-build:
	@tests/upgrade/build-release

# Unit tests under a sanitizer. UNIT_TEST=core_test builds and runs just that one.
test-asan test-tsan: test-%:
	@tools/install-deps build test
	@cmake --preset $* -DCMAKE_CXX_COMPILER_LAUNCHER=$(LAUNCHER) >/dev/null
	@cmake --build --preset $* $(if $(UNIT_TEST),--target $(UNIT_TEST))
	ctest --preset $* --parallel 2 $(if $(UNIT_TEST),--label-regex . --tests-regex '^$(UNIT_TEST)$$')

# Which lines of src/ the tests reach, in build-coverage/report. It leaves out the quota library,
# and the suites that test it, the simulator or a package. TESTS= names suites or files instead.
TESTS ?= $(addprefix --ignore=tests/,frameworks pace package python quota sim upgrade)
coverage:
	@tools/install-deps build package test coverage
	@cmake --preset coverage -DCMAKE_CXX_COMPILER_LAUNCHER=$(LAUNCHER) >/dev/null
	@cmake --build --preset coverage
	@ln -sfn ../build/deps build-coverage/deps
	@find build-coverage -name '*.gcda' -delete
	ctest --preset coverage --label-regex host
	BUILD_UNDER_TEST=build-coverage GCOV_ERROR_FILE=/dev/null $(PYTHON) -m pytest -n 5 --stop-agents $(TESTS)
	@mkdir -p build-coverage/report
	$(PYTHON) -m gcovr -j 2 --filter src/ --exclude src/quota/ --exclude-throw-branches \
	  --print-summary --html-details build-coverage/report/index.html build-coverage

# tests/python on the oldest Python, with a real torchrun and pip's own builds: too much for CI.
test-torchrun: build-tests
	test -e build/deps/torchrun/bin/torchrun || micromamba create --yes --prefix $(CURDIR)/build/deps/torchrun \
	  --override-channels --channel conda-forge --file deps/torchrun.env
	WHEEL_PYTHON=$(CURDIR)/build/deps/torchrun/bin/python $(PYTHON) -m pytest tests/python

lint: build-tests frameworks
	@tools/install-deps lint
	tools/lint

# BENCH=name runs one directory of bench/. PEER=path/to/libvgpu.so adds HAMi-core to the tables.
BENCH ?= *
bench: build-tests
	@status=0; for benchmark in bench/$(BENCH)/run.py; do \
	  PEER="$(PEER)" PYTHONPATH=tests $(PYTHON) $$benchmark || status=1; done; exit $$status

install: all
	cmake --install build --prefix $(PREFIX)

# A .deb and a tarball, in dist/. FORMATS=deb or FORMATS=tarball makes just one.
FORMATS ?= deb tarball
# ARCH=aarch64 makes them for that processor, on either.
ARCH := $(shell uname -m)
IS_CROSS := $(filter-out $(shell uname -m),$(ARCH))
package: $(if $(IS_CROSS),$(ARCH),all)
	@tools/install-deps package $(filter aarch64,$(ARCH))
	@packaging/package.py $(if $(IS_CROSS),--build build-$(ARCH)) $(if $(SYSROOT),--sysroot "$(SYSROOT)") $(FORMATS)

# The programs for AArch64, in build-aarch64. It needs Debian 12.
aarch64:
	@tools/install-deps build cross
	@tools/unpack-suites deps/cross.suites arm64
	@cmake -S . -B build-aarch64 -G Ninja --toolchain cmake/aarch64.cmake -DGPUSLICE_KUBERNETES=OFF \
	  -DGPUSLICE_TESTS=OFF -DCMAKE_CXX_COMPILER_LAUNCHER=$(LAUNCHER) >/dev/null
	@cmake --build build-aarch64

# The packages, and the tests of all that runs inside a job, for AArch64 under qemu-user: too much for CI.
test-aarch64:
	@tools/install-deps test
	@$(MAKE) --no-print-directory package ARCH=aarch64
	tests/aarch64/run

# The hardware suite, on this machine's GPUs. GPU_PYTHON is the one whose frameworks it tests.
GPU_PYTHON ?= python3
test-gpu: all
	PYTHON="$(GPU_PYTHON)" tests/gpu/run --report build/gpu-report.json $(ARGS)

# The same, packed for a node that has only Python and pytest.
gpu-bundle:
	@$(MAKE) --no-print-directory package FORMATS=gpu-bundle

# The bundle on the simulator. It runs alone, since it takes timings.
test-gpu-bundle: frameworks gpu-bundle
	@rm -rf build/gpuslice-gpu-tests
	tar -xf dist/gpuslice-gpu-tests.tar.gz -C build
	cd build/gpuslice-gpu-tests && PYTHON=$(CURDIR)/build/frameworks/bin/python \
	  build/bin/gpuslice-sim -- ./run

clean:
	rm -rf build build-*
