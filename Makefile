# The version in .python-version if it is installed, else the default one. The default is looked up outside the
# checkout, where pyenv does not insist on that file's version.
PRINT_EXECUTABLE := -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null
ifndef PYTHON
PYTHON := $(shell python$$(cat .python-version) $(PRINT_EXECUTABLE) \
	|| (cd / && (python3 $(PRINT_EXECUTABLE) || python3.15 $(PRINT_EXECUTABLE))))
endif
PYTHON_VERSION := $(shell "$(PYTHON)" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
PORT ?= 8501
BIN := .venv/bin

.PHONY: run test lint bench install install-runtime

# IMAGES reaches the shell through the environment, so any folder name stays one argument.
override IMAGES := $(value IMAGES)
export IMAGES

# A failed stage (exit 1) leaves a workspace that is still worth browsing.
run: install-runtime
ifeq ($(IMAGES),)
	$(BIN)/louvre demo -w louvre-demo || [ $$? -eq 1 ]
	$(BIN)/louvre serve -w louvre-demo --port $(PORT)
else
	$(BIN)/louvre run -- "$$IMAGES" || [ $$? -eq 1 ]
	$(BIN)/louvre serve --port $(PORT)
endif

# The models in tests are too small to use several threads, so each core gets a process.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the tables of docs/methods/benchmarks.md. PARTS may name some of small, large and scale.
bench: install
	$(BIN)/python benchmarks/pipeline.py $(PARTS)

# Each marker file is written only after its step has succeeded.
ENVIRONMENT := .venv/created-with-$(PYTHON_VERSION)
# Without bytecode, every command would compile torch again where PYTHONDONTWRITEBYTECODE is set.
INSTALL := $(BIN)/uv pip install --compile-bytecode --python $(BIN)/python --editable

install-runtime: .venv/installed-runtime
install: .venv/installed-dev

# An environment of another Python version is replaced.
$(ENVIRONMENT):
	$(if $(PYTHON_VERSION),,$(error louvre needs Python 3.14 or later. Install it, or set PYTHON to its path))
	"$(PYTHON)" -m venv $$(grep -qs '^version[_a-z]* = $(PYTHON_VERSION)' .venv/pyvenv.cfg || echo --clear) .venv
	$(BIN)/python -m pip install uv
	touch $@

.venv/installed-runtime: $(ENVIRONMENT) pyproject.toml
	rm -f .venv/installed-*
	$(INSTALL) .
	touch $@

.venv/installed-dev: $(ENVIRONMENT) pyproject.toml
	rm -f .venv/installed-*
	$(INSTALL) ".[dev]"
	touch .venv/installed-runtime $@
