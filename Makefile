PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CONSTRAINTS ?= -c constraints.txt
# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-trainers test-vision test-minio lint bench test-newest test-lowest

demo: $(VENV)/.installed
	$(BIN)/iobench demo

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not slow'

# Whole commands, the manual's examples, the corpus, and servers for TLS, a proxy and the drivers.
test-slow: $(VENV)/.installed
	$(BIN)/pip install -q $(CONSTRAINTS) --group remote
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

# Inside the real trainers and libraries. nnU-Net brings torchvision, which it does not need, and which breaks
# Lightning where it was built for another torch.
test-trainers: $(VENV)/.installed
	$(BIN)/pip install -q $(CONSTRAINTS) --group trainers
	$(BIN)/python -c 'import torchvision' 2>/dev/null || $(BIN)/pip uninstall -qy torchvision
	$(BIN)/pytest -q tests/trainers

# Against torchvision, in an environment of its own, as it needs the very torch that it was built for.
VISION_VENV ?= .venv-vision
test-vision:
	test -x $(VISION_VENV)/bin/python || $(PYTHON) -m venv $(VISION_VENV)
	$(VISION_VENV)/bin/pip install -q torch==2.14.1 torchvision==0.29.1 hypothesis pytest -e '.[images,tables]'
	$(VISION_VENV)/bin/pytest -q tests/vision

# The tests of URLs again, on a real S3 server: make test-minio MINIO=/path/to/minio
MINIO ?= minio
test-minio: $(VENV)/.installed
	IOBENCH_MINIO="$(MINIO)" $(BIN)/pytest -q tests/storage/test_urls.py tests/storage/test_bucket_commands.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the reader table in benchmarks/README.md. Needs about 12 GB of disk and a quiet machine.
bench: $(VENV)/.installed
	$(BIN)/pip install -q $(CONSTRAINTS) --group bench
	$(BIN)/pytest -q benchmarks --benchmark-quiet --publish

# The tests on another Python, with the newest libraries that it gets: make test-newest NEWEST=python3.14
NEWEST ?= python3.13
test-newest:
	$(MAKE) test PYTHON=$(NEWEST) VENV=.venv-newest CONSTRAINTS=

# The tests with the lowest version that pyproject.toml allows of each library. Its torch is a download of 2.5 GB.
LOWEST_VENV ?= .venv-lowest
test-lowest:
	mkdir -p $(LOWEST_VENV)
	sed -n '/^\[dependency-groups\]/q;p' pyproject.toml | grep -oE '"[a-z0-9-]+>=[0-9.]+' | sed 's/"//;s/>=/==/' \
		| grep -v hatchling > $(LOWEST_VENV)/constraints.txt
	$(MAKE) test VENV=$(LOWEST_VENV) CONSTRAINTS="-c $(LOWEST_VENV)/constraints.txt"

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q $(CONSTRAINTS) -e '.[medical,dask,s3,images,tables,hdf5-filters,safetensors]' --group dev
	touch $@
