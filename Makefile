PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup pretrained demo test test-cluster lint

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check --no-compile -e '.[dev]'
	touch $@

# For the test that compares the two image loaders. The tests themselves download nothing.
pretrained: setup
	$(BIN)/hf download timm/resnet18.a1_in1k model.safetensors

demo: setup
	$(BIN)/raynas search examples/digits.py

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Two hosts in network namespaces with no route out. Needs root, iproute2, openssh-server and rsync.
test-cluster: setup
	$(BIN)/pytest -m cluster

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
