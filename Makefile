# make build      compile the kernels for every chip, or for TARGETS="sm_90a ..."
# make run        compile them for the GPU that is present, if any, and run the benchmark
# make test       compile them for every chip, and run the tests: on every core, or in one process if there is a GPU
# make lint       ruff and mypy
# make mirrors    write the Python side of the structs and sizes that kernels share with it
# make rehearse   on a Hopper GPU: the GPU tests, with other chips' code and plans
# make rehearsal-cubins   only compile those, into build/rehearsal, to copy to a machine with an older nvcc
# make sanitize   on a GPU: `nvfp4 check` under compute-sanitizer
#
# ARGS go to the command. These set up .venv as needed.
# With PYTHON=some/python, they use that environment as it is, offline. If its nvcc is older than
# toolkit 13.2.2's, the cubins for Blackwell are left out.

ifeq ($(MAKELEVEL),0)
MAKEFLAGS += --jobs=$(shell nproc) --no-print-directory
endif
.DELETE_ON_ERROR:
.PHONY: build build-present setup run test lint mirrors rehearse rehearsal-cubins sanitize clean

ifdef PYTHON
BASE_PYTHON := $(PYTHON)
else
BASE_PYTHON := python3
PYTHON := .venv/bin/python
COMPILER := .venv/has-compiler
PACKAGE := .venv/has-package
TOOLS := .venv/has-tools
endif

TARGETS :=
CUBINS := $(shell $(BASE_PYTHON) -m cubin_build list $(TARGETS))
ifeq ($(CUBINS),)
$(error $(BASE_PYTHON) could not list the cubins; Python 3.11 or later is needed, and known TARGETS)
endif

build: $(CUBINS)

build-present: $(PACKAGE)
	@target=$$($(PYTHON) -m cubin_build present-target) && { [ -z "$$target" ] || $(MAKE) build TARGETS=$$target; }

# The compiler is installed first, so that the other packages arrive while it works.
setup: $(COMPILER)
	@$(MAKE) $(TOOLS) build

run: build-present
	$(PYTHON) -m nvfp4 bench $(ARGS)

test: setup
	$(PYTHON) -m pytest --numprocesses auto --dist worksteal $(ARGS)

lint: $(TOOLS)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

mirrors:
	$(BASE_PYTHON) -m cubin_build mirrors

rehearse: setup
	for chip in sm_100a sm_120f sm_80; do $(PYTHON) -m pytest -m gpu --rehearse $$chip $(ARGS) || exit; done

rehearsal-cubins: $(COMPILER) $(TOOLS)
	$(PYTHON) -m tests.helpers.rehearsal

sanitize: build-present
	for tool in memcheck racecheck synccheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(PYTHON) -m nvfp4 check $(ARGS) || exit; done

clean:
	rm -rf nvfp4/_cubins build dist

# Each word is NAME=FILE, for a cubin's source or a header that it includes.
INPUTS := $(shell $(BASE_PYTHON) -m cubin_build inputs)
ifeq ($(INPUTS),)
$(error $(BASE_PYTHON) could not follow the includes in ptx/)
endif
inputs_of = $(patsubst $(1)=%,%,$(filter $(1)=%,$(INPUTS)))

.SECONDEXPANSION:
nvfp4/_cubins/%.cubin: $$(call inputs_of,$$(*F)) cubin_build/toolchain.py | $(COMPILER)
	$(PYTHON) -m cubin_build compile $@

# The lock keeps parallel jobs from installing at once.
INSTALL := flock .venv $(PYTHON) -m pip install --quiet
INSTALL_PACKAGE := $(INSTALL) --no-build-isolation --config-settings cubins=none --editable

.venv/exists:
	$(BASE_PYTHON) -m venv .venv
	$(INSTALL) 'setuptools>=77'
	touch $@

.venv/has-compiler: cubin_build/toolchain.py | .venv/exists
	$(INSTALL) setuptools $$($(PYTHON) -m cubin_build missing-packages)
	touch $@

.venv/has-package: pyproject.toml | .venv/exists
	$(INSTALL_PACKAGE) .
	touch $@

.venv/has-tools: pyproject.toml | .venv/exists
	$(INSTALL_PACKAGE) '.[dev]'
	touch $@ .venv/has-package
