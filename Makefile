# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The C++ tests and clang-tidy take each target as one translation unit, which halves a fresh build. Files of one target
# therefore need distinct names in their anonymous namespaces. UNITY=OFF rebuilds faster after a small edit.
UNITY ?= ON

VENV := $(CURDIR)/.venv
BIN := .venv/bin
export PATH := $(VENV)/bin:$(PATH)
# Or each new process would compile PyTorch's modules again.
unexport PYTHONDONTWRITEBYTECODE

# Directories are listed too, so that removing a file also counts as a change.
PACKAGE_SOURCES := CMakeLists.txt pyproject.toml $(shell find include src python -name __pycache__ -prune -o -print)
CPP_FILES := $(shell find include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh')

TOOLS := .venv/tools.stamp
LIBRARIES := .venv/libraries.stamp
PACKAGE := .venv/tilewise.stamp

.PHONY: demo install build-cpp test test-cpp test-python lint lint-cpp lint-python format configure clean

demo: $(PACKAGE)
	$(BIN)/python examples/packed_documents.py

install: $(PACKAGE)

test: test-cpp test-python

build-cpp: configure
	$(BIN)/cmake --build build/cpp --parallel $(JOBS)

test-cpp: build-cpp
	$(BIN)/ctest --test-dir build/cpp --parallel $(JOBS) --output-on-failure --no-tests=error

# By default malloc hands each large tensor back to the system, and the next one pays for its page faults.
MALLOC := glibc.malloc.mmap_threshold=0x10000000:glibc.malloc.trim_threshold=0x40000000:glibc.malloc.hugetlb=1
test-python: $(PACKAGE)
	GLIBC_TUNABLES=$(MALLOC) $(BIN)/python -m pytest -n $(JOBS)

lint: lint-python lint-cpp

lint-python: $(LIBRARIES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy python examples

# The binding is compiled only as part of the package, so its flags come from that build.
lint-cpp: configure $(PACKAGE)
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/python scripts/tidy.py --jobs $(JOBS) build/cpp build/package

format: $(TOOLS)
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# The GPU evaluates masks on index values that nobody has checked, with code that these tests run under sanitizers.
configure: $(TOOLS)
	@$(BIN)/cmake -S . -B build/cpp -G Ninja --log-level=WARNING -DTILEWISE_BUILD_TESTS=ON \
	  -DTILEWISE_SANITIZE=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DCMAKE_UNITY_BUILD=$(UNITY) -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE="$(VENV)/bin/python" || { \
	  echo "The C++ tests need GoogleTest. If that is what is missing, install libgtest-dev and libgmock-dev" \
	    "(Debian, Ubuntu) or gtest-devel and gmock-devel (Fedora). 'make test-python' works without it." >&2; exit 1; }

clean:
	rm -rf build $(PACKAGE)

$(TOOLS): requirements-tools.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -r $<
	@touch $@

# Most of their modules are never imported, so those are not compiled ahead.
$(LIBRARIES): requirements-dev.txt $(TOOLS)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile -r $<
	@touch $@

$(PACKAGE): $(LIBRARIES) $(PACKAGE_SOURCES)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
	  --config-settings=build-dir=build/package --config-settings=cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON .
	@touch $@
