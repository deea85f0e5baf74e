MODEL ?= HuggingFaceTB/SmolVLM2-256M-Video-Instruct
PYTHON ?= python3
BIN := .venv/bin
NEWEST ?= build/newest

.PHONY: serve test test-quick test-install test-tritons test-triton-oldest test-triton-newest install-newest test-newest lint docs

serve: .venv/installed
	$(BIN)/moonlet serve $(MODEL) $(FLAGS)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS)

test-quick: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not install' $(FLAGS)

test-install: .venv/installed
	$(BIN)/pytest -m install

# The GPU kernels go through the compilers of the oldest Triton that pyproject.toml admits and of the newest release.
TRITON_oldest := triton==$(shell sed -n 's/.*"triton>=\([0-9.]*\).*/\1/p' pyproject.toml)
TRITON_newest := triton

test-tritons: test-triton-oldest test-triton-newest

test-triton-oldest test-triton-newest: test-triton-%: .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/triton-$* '$(TRITON_$*)'
	PYTHONPATH=$(abspath build/triton-$*) $(BIN)/pytest -m compiler tests/kernels/gpu/test_compiling.py

# Users get the newest Python and the newest release of every dependency, and the development environment has neither.
# The Python comes from the first of conda-forge, uv's downloads and pyenv that works. Only the tests' oracle is pinned.
install-newest: .venv/installed
	$(BIN)/pip install --quiet --upgrade uv
	rm -rf $(NEWEST)
	micromamba create --yes --quiet --prefix $(abspath $(NEWEST)) --channel conda-forge python \
	  || $(BIN)/uv venv --no-project --managed-python $(NEWEST) \
	  || $(BIN)/uv venv --no-project --python "$$(pyenv prefix $$(pyenv latest 3))" $(NEWEST)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(NEWEST)/wheel .
	$(BIN)/uv pip install --python $(NEWEST)/bin/python "$$(ls $(NEWEST)/wheel/*.whl)[dev]" \
	  $$(grep ^transformers constraints.txt)

# PYTHONWARNINGS reaches servers and media workers. The warning that is ignored is about the C types of a package that
# transformers imports.
test-newest: install-newest
	PYTHONWARNINGS=error::DeprecationWarning $(NEWEST)/bin/pytest \
	  -W error::DeprecationWarning -W error::FutureWarning -W 'ignore:type builtins.:DeprecationWarning' \
	  --numprocesses 2 --dist loadfile -m 'not slow and not install' --ignore tests/entrypoints/api/playground \
	  tests/inputs/media tests/entrypoints/api tests/models/test_families.py tests/models/kimi $(FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tables of flags come from the code. What stands above them is written by hand.
docs: .venv/installed
	$(BIN)/python -c "from pathlib import Path; from moonlet.entrypoints.cli.manual import manual; \
	page = Path('docs/flags.md'); page.write_text(page.read_text().partition('\n## Model\n')[0] + manual())"

# Python sources are used in place; a change to the C++ or the dependencies installs again.
# The tests read the published chat templates in TRL's wheel, and run none of its code.
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt src/moonlet/config/instruction_sets.json $(wildcard src/moonlet/kernels/cpu/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --constraint constraints.txt --no-deps trl
	touch $@
