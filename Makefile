MODEL ?= HuggingFaceTB/SmolVLM2-256M-Video-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-quick test-install lint docs

serve: .venv/installed
	$(BIN)/moonlet serve $(MODEL) $(FLAGS)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS)

test-quick: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not install' $(FLAGS)

test-install: .venv/installed
	$(BIN)/pytest -m install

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
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt src/moonlet/config/instruction_sets.json $(wildcard src/moonlet/kernels/cpu/native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
