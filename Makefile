# Every target sets up its own environment. PYTHON= picks the interpreter, and ARGS= passes
# overrides to the command or options to pytest.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

# The stamp is named after the interpreter, so that another one makes a new environment.
INTERPRETER := $(shell "$(PYTHON)" -c 'import os, sys, zlib; \
	sys.version_info < (3, 11) or \
	print(zlib.crc32(f"{os.path.realpath(sys.executable)} {sys.version} {os.getcwd()}".encode()))')
CREATED := $(VENV)/created-$(INTERPRETER)

# uv installs several times sooner than pip. Where it is absent, or fails because only pip's
# settings name the index, pip does the work. Bytecode that cannot be written later is written now.
UV ?= $(shell command -v uv)
UV_INSTALL = "$(UV)" pip install --quiet --python $(BIN)/python \
	$(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
PIP_INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
install = $(if $(UV),$(UV_INSTALL) $(1) ||) $(PIP_INSTALL) $(1)

.PHONY: run test test-slow test-long test-oldest test-oldest-here lint lint-here docs reference \
	snapshot benchmark benchmark-gpu
.DELETE_ON_ERROR:

run: $(VENV)/installed
	$(BIN)/probgraph $(ARGS)

test: $(VENV)/installed-test
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/installed-test
	$(PYTEST) -m "slow and not long" $(ARGS)

test-long: $(VENV)/installed-test
	$(PYTEST) -m long $(ARGS)

# The main job and the NumPyro bridge, with every dependency at its lower bound.
test-oldest:
	@$(MAKE) --no-print-directory test-oldest-here VENV=$(VENV)-oldest

test-oldest-here: $(VENV)/installed-oldest
	rm -rf $(VENV)/fit
	$(BIN)/probgraph hydra.run.dir=$(VENV)/fit inference.progress=false
	test -s $(VENV)/fit/report.html
	$(PYTEST) -m "not long" -k "not every_family and not benchmark" tests/inference/numpyro $(ARGS)

# In an environment of its own, so that the tests' NumPy is not held back with that of the lint extra.
lint:
	@$(MAKE) --no-print-directory lint-here VENV=$(VENV)-lint

lint-here: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The variable turns off the theme's notice about MkDocs 2, which the docs extra rules out.
docs: $(VENV)/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict $(ARGS)

reference: $(VENV)/installed
	$(BIN)/python -m tools.reference

snapshot: reference
	$(BIN)/python -m tools.snapshot

benchmark: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks.nuts $(ARGS)

benchmark-gpu: $(VENV)/installed-cuda
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(CREATED):
	$(if $(INTERPRETER),,$(error $(PYTHON) is not Python 3.11 or later; choose one with PYTHON=))
	@test ! -e "$(VENV)" || test -f "$(VENV)/pyvenv.cfg" || test -z "$$(ls -A "$(VENV)")" || \
		{ echo "$(VENV) is not a virtual environment, so it will not be replaced" >&2; exit 1; }
	"$(PYTHON)" -m venv --clear $(VENV)
	@touch $@

$(VENV)/installed: pyproject.toml $(CREATED)
	$(call install,--editable .)
	@touch $@

$(VENV)/installed-oldest: pyproject.toml $(CREATED)
	$(BIN)/python -m tools.lower_bounds >$(VENV)/constraints.txt
	$(call install,--constraint $(VENV)/constraints.txt --editable ".[test]")
	@touch $@

$(VENV)/installed-%: pyproject.toml $(CREATED)
	$(call install,--editable ".[$*]")
	@touch $@
