PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test pytest test-slow lint docs bench images try-images

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/fedsim run demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# One worker more than the cores, because tests of real processes spend much time waiting.
pytest: install
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

test: install
	$(MAKE) --jobs 2 lint pytest

test-slow: install .venv-vision/.installed
	$(BIN)/pytest -m 'slow and not vision'
	.venv-vision/bin/pytest -m vision

# torchvision imports only beside the build of PyTorch that it was made for.
.venv-vision/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable '.[dev,vision]'
	touch $@

docs: install
	$(BIN)/python -m fedsim.experiments.scenario.reference > docs/scenario-reference.md

.venv-pfl:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet --constraint constraints.txt torch 'pfl==0.6.*'

bench: install .venv-pfl
	$(BIN)/python benchmarks/compare.py --pfl .venv-pfl/bin/python $(ARGS)
	$(BIN)/python benchmarks/limit.py $(ARGS)
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/deployment.py
	$(BIN)/python benchmarks/secure_aggregation.py
	$(BIN)/python benchmarks/dp_sgd.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/graph_scaling.py
	$(BIN)/python benchmarks/accounting.py
	$(BIN)/python benchmarks/loading.py

images:
	docker/build.sh $(ARGS)

try-images: install
	PATH=$(abspath $(BIN)):$$PATH docker/try.sh
