# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The C++ tests and clang-tidy take each target as one translation unit, which halves a fresh build. Files of one target
# therefore need distinct names in their anonymous namespaces. UNITY=OFF rebuilds faster after a small edit.
UNITY ?= ON
# uv installs PyTorch several times as fast, but does not read pip's settings.
INSTALLER ?= pip

VENV := $(CURDIR)/.venv
BIN := .venv/bin
export PATH := $(VENV)/bin:$(PATH)
# Or each new process would compile PyTorch's modules again.
unexport PYTHONDONTWRITEBYTECODE
# Or Ninja would try to join make's jobserver, whose protocol it does not speak.
unexport MAKEFLAGS

# Directories are listed too, so that removing a file also counts as a change.
PACKAGE_SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include src python -name __pycache__ -prune -o -print)
CPP_FILES := $(shell find examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh')

TOOLS := .venv/tools.stamp
LIBRARIES := .venv/libraries.stamp
PACKAGE := .venv/tilewise.stamp
DIST := build/dist.stamp

CMAKE_UNITY := -DCMAKE_UNITY_BUILD=$(UNITY) -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
CONFIGURE_TESTS := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DTILEWISE_BUILD_TESTS=ON $(CMAKE_UNITY) \
  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE="$(VENV)/bin/python"
BUILD_WHEEL := $(BIN)/python -m build --no-isolation --wheel -C build-dir=$(CURDIR)/build/package build/source

.PHONY: demo install dist build-cpp test test-cpp test-python test-packages test-wheels test-cpp-package
.PHONY: lint lint-cpp lint-python format configure clean

demo: $(PACKAGE)
	$(BIN)/python examples/packed_documents.py

install: $(PACKAGE)

dist: $(DIST)

test: test-cpp test-python

build-cpp: configure
	$(BIN)/cmake --build build/cpp --parallel $(JOBS)

# Threads that spin while they wait would take the cores from the other tests.
test-cpp: build-cpp
	OMP_WAIT_POLICY=passive $(BIN)/ctest --test-dir build/cpp --parallel $(JOBS) --output-on-failure --no-tests=error

# By default malloc hands each large tensor back to the system, and the next one pays for its page faults.
MALLOC := glibc.malloc.mmap_threshold=0x10000000:glibc.malloc.trim_threshold=0x40000000:glibc.malloc.hugetlb=1
test-python: $(PACKAGE)
	GLIBC_TUNABLES=$(MALLOC) $(BIN)/python -m pytest -n $(JOBS)

test-packages: test-wheels test-cpp-package

# The wheel without CUDA reuses the other's objects, so a part of the tests is enough for it.
CPU_TESTS ?= $(patsubst %,tests/python/test_%.py,arguments autograd masks merge)
test-wheels: $(DIST) $(LIBRARIES)
	TILEWISE_CUDA=OFF $(BUILD_WHEEL) --outdir build/without-cuda
	$(BIN)/python scripts/check_wheel.py dist/*.whl
	$(BIN)/python scripts/check_wheel.py build/without-cuda/*.whl --without-cuda --tests $(CPU_TESTS)

test-cpp-package: $(TOOLS)
	scripts/check-cpp-package -DTILEWISE_CUDA=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0 $(CMAKE_UNITY) \
	  -DCMAKE_PREFIX_PATH="$$(echo $(VENV)/lib/*/site-packages/nlohmann_json)"

lint: lint-python lint-cpp

lint-python: $(LIBRARIES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy python examples

# These two builds are only configured, for their flags.
lint-cpp: $(TOOLS)
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(CONFIGURE_TESTS) -B build/lint -DSKBUILD=ON -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	$(CONFIGURE_TESTS) -B build/lint-without-cuda -DTILEWISE_CUDA=OFF
	$(BIN)/python scripts/tidy.py --jobs $(JOBS) build/lint build/lint-without-cuda

format: $(TOOLS)
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# The GPU evaluates masks on index values that nobody has checked, with code that these tests run under sanitizers.
configure: $(TOOLS)
	@$(CONFIGURE_TESTS) -B build/cpp -DTILEWISE_SANITIZE=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1 || { \
	  echo "The C++ tests need GoogleTest. If that is what is missing, install libgtest-dev and libgmock-dev" \
	    "(Debian, Ubuntu) or gtest-devel and gmock-devel (Fedora). 'make test-python' works without it." >&2; exit 1; }

clean:
	rm -rf build dist $(PACKAGE)

# Most modules are never imported, so neither installer compiles them ahead.
INSTALL_pip := $(BIN)/python -m pip install --disable-pip-version-check --no-compile
INSTALL_uv := $(BIN)/uv pip install --python $(BIN)/python
INSTALL := $(INSTALL_$(INSTALLER))

$(TOOLS): requirements-tools.txt
	$(PYTHON) -m venv .venv
	$(INSTALL_pip) $(INSTALLER)
	$(INSTALL) -r $<
	@touch $@

$(LIBRARIES): requirements-dev.txt $(TOOLS)
	$(INSTALL) -r $<
	@touch $@

# The wheel is built from the sdist, so the tests cover both. Files keep their times, so a rebuild is incremental.
$(DIST): $(TOOLS) $(PACKAGE_SOURCES)
	rm -rf dist build/source build/without-cuda
	mkdir -p build/source
	$(BIN)/python -m build --no-isolation --sdist -C sdist.reproducible=false
	tar --extract --file dist/*.tar.gz --strip-components=1 --directory build/source
	$(BUILD_WHEEL) --outdir dist
	@touch $@

$(PACKAGE): $(DIST) $(LIBRARIES)
	$(INSTALL) --quiet --force-reinstall --no-deps dist/*.whl
	@touch $@
