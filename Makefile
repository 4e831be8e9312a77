PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup pretrained demo test test-slow test-cluster test-long test-floors fuzz lint

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -e '.[dev]'
	touch $@

# For the tests of a trained ResNet and DistilBERT. The tests themselves download nothing.
pretrained: setup
	$(BIN)/hf download timm/resnet18.a1_in1k model.safetensors
	$(BIN)/hf download distilbert/distilbert-base-uncased-finetuned-sst-2-english \
		config.json model.safetensors tokenizer_config.json vocab.txt

demo: setup
	$(BIN)/raynas search examples/digits.py

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Those that start Ray or a browser, or train for more than a few seconds.
test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'slow and not cluster and not long'

# Two hosts in network namespaces with no route out. Needs root, iproute2, openssh-server and rsync.
test-cluster: setup
	$(BIN)/pytest -m 'cluster and not long'

# Faults that take too long for CI. Those on two hosts build on the other tests of their cluster.
test-long: setup
	$(BIN)/pytest -m 'cluster or long'

# Another 7 GB, with the least version of each dependency. The tests' own tools are the latest.
.venv-floors/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-floors
	grep -oE '"[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > .venv-floors/floors.txt
	.venv-floors/bin/pip install --disable-pip-version-check -c .venv-floors/floors.txt -e '.[dev]'
	touch $@

test-floors: .venv-floors/installed
	.venv-floors/bin/pytest --numprocesses 2 --dist loadfile

# Ten minutes of new inputs for each parser. `make test` gives them a few seeded ones.
fuzz: setup
	RAYNAS_FUZZ_SECONDS=600 $(BIN)/pytest --numprocesses 3 --timeout 0 -rP tests/test_fuzz.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
