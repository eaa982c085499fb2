PYTHON ?= python3
BIN := .venv/bin
# The strict mode links each file, which lets mypy see spec/ and impl/ inside the package.
# A new file needs a new link, so the source folders are prerequisites of the install.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile \
	--config-settings editable_mode=strict --editable
# Only what is imported gets compiled, and then only once.
unexport PYTHONDONTWRITEBYTECODE
FOLDERS := $(shell find src/truestep spec impl -type d -not -name __pycache__)

.PHONY: conformance test test-full pytest lint floors power opinfo survey dialects benchmark clean

conformance: .venv/installed
	$(BIN)/truestep check

test: .venv/installed-test
	$(MAKE) --jobs 2 lint pytest MARKS='not full'

test-full: .venv/installed-test
	$(MAKE) --jobs 2 lint pytest

# Idle threads would otherwise spin on the cores that the other workers need. With worksteal, a
# worker keeps to neighbouring tests, which share their kernels and their bounds.
pytest: .venv/installed-test
	OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m '$(MARKS)'

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p truestep
	$(BIN)/lint-imports

power: .venv/installed-test
	PYTHONPATH=proofs_tests $(BIN)/python -m power --jobs $$(getconf _NPROCESSORS_ONLN)

opinfo: .venv/installed-test
	PYTHONPATH=proofs_tests $(BIN)/python -m opinfo

# Each ">=" of the package and of its extras for a CPU, as "==".
PINS := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	extras = [project["optional-dependencies"][each] for each in ("torch", "jax", "keras")]; \
	print(*sum(extras, project["dependencies"]))
FLOORS ?= .venv-floors

floors:
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet --no-compile . pytest \
		$$($(PYTHON) -c '$(PINS)' | sed 's/>=/==/g')
	$(FLOORS)/bin/python -m pytest tests/test_dependencies.py tests/test_command.py tests/expected
	for each in "numpy --rule adam --op softmax" "torch.optim:AdamW --rule adamw" \
		"torch --op gelu" "jax --op relu" "optax --rule sgd" "keras --rule sgd"; do \
		$(FLOORS)/bin/truestep check $$each --dtype float32 --budget 0 || exit; \
	done
	$(FLOORS)/bin/truestep compare
	$(FLOORS)/bin/python -c 'import torch, truestep; \
		truestep.check_model(torch.nn.Linear(4, 3), torch.randn(8, 4), torch.sum).assert_passed()'

# TensorFlow would change the versions in .venv, so these have an environment of their own.
DIALECTS ?= .venv-dialects

survey: .venv/installed-test dialects
	$(BIN)/python benchmarks/survey.py

dialects:
	$(PYTHON) -m venv $(DIALECTS)
	$(DIALECTS)/bin/python -m pip install --quiet --no-compile . tensorflow-cpu onnx 'mlx[cpu]'
	$(DIALECTS)/bin/python benchmarks/survey.py tensorflow-cpu onnx mlx

benchmark: .venv/installed-test
	for each in optimizer_step training_step ops checking auditing large_calls references whole_model loading suite; do \
		env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/$$each.py || exit; \
	done

# The pip that comes with Python 3.11 takes twice as long over the test extra.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$@ -m pip install --quiet --upgrade pip

.venv/installed: pyproject.toml $(FOLDERS) | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-test: pyproject.toml $(FOLDERS) | $(BIN)/python
	$(INSTALL) '.[test]'
	touch $@ .venv/installed

clean:
	rm -rf .venv .venv-* build src/*.egg-info *.egg-info
