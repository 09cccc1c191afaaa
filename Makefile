# make build      compile the kernels
# make run        ... and run the benchmark
# make test       ... and run the tests
# make lint       ruff and mypy
# make rehearse   on a Hopper GPU: the GPU tests, with other chips' code and plans
# make sanitize   on a GPU: `nvfp4 check` under compute-sanitizer
#
# ARGS go to the command. These set up .venv as needed.
# With PYTHON=some/python, they use that environment as it is, offline.

MAKEFLAGS += --jobs=$(shell nproc)
.DELETE_ON_ERROR:
.PHONY: build setup run test lint rehearse sanitize clean

ifdef PYTHON
BASE_PYTHON := $(PYTHON)
else
BASE_PYTHON := python3
PYTHON := .venv/bin/python
COMPILER := .venv/has-compiler
PACKAGES := .venv/has-packages
endif

CUBINS := $(shell $(BASE_PYTHON) -m cubin_build list)
ifeq ($(CUBINS),)
$(error $(BASE_PYTHON) could not list the cubins; Python 3.11 or later is needed)
endif

build: $(CUBINS)

setup: build $(PACKAGES)

run: setup
	$(PYTHON) -m nvfp4 bench $(ARGS)

test: setup
	$(PYTHON) -m pytest $(ARGS)

lint: $(PACKAGES)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

rehearse: setup
	for chip in sm_100a sm_120f sm_80; do $(PYTHON) -m pytest -m gpu --rehearse $$chip $(ARGS) || exit; done

sanitize: setup
	for tool in memcheck racecheck synccheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(PYTHON) -m nvfp4 check $(ARGS) || exit; done

clean:
	rm -rf nvfp4/_cubins build dist

SOURCES := $(shell find ptx -name '*.cu')
HEADERS := $(shell find ptx -name '*.cuh')
source_of = $(filter %/$(1).cu,$(SOURCES))

.SECONDEXPANSION:
nvfp4/_cubins/%.cubin: $$(call source_of,$$(*F)) $(HEADERS) cubin_build/toolchain.py | $(COMPILER)
	$(PYTHON) -m cubin_build compile $@

.venv/has-compiler:
	$(BASE_PYTHON) -m venv .venv
	$(PYTHON) -m pip install --quiet 'setuptools>=77' $$($(PYTHON) -m cubin_build missing-packages)
	touch $@

# An editable install builds the cubins too, so it waits for them instead of racing for them.
.venv/has-packages: pyproject.toml | $(COMPILER) $(CUBINS)
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable '.[dev]'
	touch $@
