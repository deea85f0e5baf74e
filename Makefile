MODEL ?= HuggingFaceTB/SmolVLM2-256M-Video-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint

serve: .venv/installed
	$(BIN)/moonlet serve $(MODEL) $(FLAGS)

test: .venv/installed
	$(BIN)/pytest $(FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python sources are used in place; a change to the C++ or the dependencies installs again.
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard src/moonlet/kernels/cpu/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
