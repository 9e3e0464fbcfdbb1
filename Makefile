PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
# One worker more than the cores, because tests of real processes spend much time waiting.
PARALLEL := --numprocesses 3 --dist loadgroup

.PHONY: install demo test pytest test-slow test-lowest lint docs site bench images try-images

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python scripts/install_torch.py
	$(PIP) --editable .
	touch $@

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python scripts/install_torch.py
	$(PIP) --editable '.[dev]'
	touch $@ .venv/.base

install: .venv/.installed

demo: .venv/.base
	$(BIN)/fedsim run demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: install
	$(BIN)/pytest $(PARALLEL)

test: install
	$(MAKE) --jobs 2 lint site pytest

test-slow: install .venv-vision/.installed
	$(BIN)/pytest $(PARALLEL) -m 'slow and not vision and not alone'
	$(BIN)/pytest -m alone
	.venv-vision/bin/pytest -m vision

# The oldest release of each library that pyproject.toml admits. pip cannot choose so, and uv can.
test-lowest: install
	$(BIN)/uv venv --clear --seed --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct --editable '.[datasets,hf,ray,tensorboard]'
	.venv-lowest/bin/python -m pip install --editable '.[dev]'
	.venv-lowest/bin/pytest $(PARALLEL)

# torchvision imports only beside the build of PyTorch that it was made for.
.venv-vision/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable '.[dev,vision]'
	touch $@

docs: install
	$(BIN)/python -m fedsim.experiments.scenario.reference > docs/reference/scenario-keys.md
	$(BIN)/python tests/promises/test_public_surface.py > tests/promises/surface.txt

site: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

.venv-pfl:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet --constraint constraints.txt torch 'pfl==0.6.*'

bench: install .venv-pfl
	$(BIN)/python benchmarks/compare.py --pfl .venv-pfl/bin/python $(ARGS)
	$(BIN)/python benchmarks/gpu.py --pfl .venv-pfl/bin/python $(ARGS)
	$(BIN)/python benchmarks/limit.py $(ARGS)
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/features.py $(ARGS)
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/flower_app.py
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
	$(BIN)/pytest -m slow tests/images
