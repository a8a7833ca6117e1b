# Each target sets up .venv with what it needs. To use an interpreter that has it all already:
#     make test PYTHON=python3
VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
# More arguments for pip, as 'torch==2.11.*', and for the target's own command.
PIP_ARGS ?=
ARGS ?=

needs = $(if $(filter file,$(origin PYTHON)),$(VENV)/.has-$(1))

.PHONY: demo test lint bench

demo: $(call needs,pygraphviz)
	$(PYTHON) -m fxpasses demo $(ARGS)

test: $(call needs,pygraphviz) $(call needs,tests)
	$(PYTHON) -m pytest $(ARGS)

lint: $(call needs,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(call needs,benchmarks)
	$(PYTHON) -m benchmarks.race $(ARGS)

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --editable '.[$*]' $(PIP_ARGS)
	touch $@

.NOTPARALLEL:
