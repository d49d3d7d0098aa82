PYTHON ?= python3
BIN := .venv/bin
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: install demo test test-slow test-torch test-torch-suite test-pytorch test-cases test-ray test-frameworks test-browser test-ucc test-gpu gpu-wheels compare schema lint format bench lock clean

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# The script hangs on purpose, so the demo succeeds when dryrank says so.
demo: install
	@mkdir -p build && rm -f build/demo.json
	$(BIN)/dryrank run -n 4 --json build/demo.json scenarios/training/uneven_batches.py || true
	@grep -q '"outcome": "hang"' build/demo.json

# The tests start hundreds of interpreters, each of which would compile the source where it may not write bytecode.
test: lint
	$(BIN)/python -m compileall -q dryrank emulator hwmode
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

OTHER := build/torch-$(or $(TORCH),newest)

test-torch:
	test -d $(OTHER) || $(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/pip install --quiet --upgrade torch$(if $(TORCH),==$(TORCH)) --editable ".[dev]"
	$(OTHER)/bin/python -c 'import torch; print("torch", torch.__version__)'
	$(OTHER)/bin/pytest -n 2 --dist loadfile -m "not slow"

SUITE := $(BIN)/pytest --dryrank tests/torch_suite/suite.py

test-torch-suite: install
	@failed=0; export WORLD_SIZE=4; \
	BACKEND=gloo $(SUITE) --dryrank-gpus 0 || failed=1; \
	for backend in gloo nccl ucc; do BACKEND=$$backend $(SUITE) || failed=1; done; \
	exit $$failed

test-pytorch: install
	$(BIN)/python -m tests.pytorch_tree.runner \
		"$(or $(PYTORCH),$(error name a PyTorch source tree: make test-pytorch PYTORCH=DIR))" $(FILES)

test-cases: install
	$(BIN)/python tests/exploration/long_checks.py

test-ray:
	test -d build/ray || $(PYTHON) -m venv build/ray
	build/ray/bin/pip install --quiet --constraint requirements.lock --editable ".[dev,ray]"
	build/ray/bin/pytest tests/exploration/test_ray.py

test-frameworks:
	test -d build/frameworks || $(PYTHON) -m venv build/frameworks
	build/frameworks/bin/pip install --quiet torch==2.13.0 --editable ".[dev,frameworks,fault-tolerance]"
	build/frameworks/bin/pytest tests/frameworks tests/cuda/test_triton_kernels.py

test-browser: install
	command -v chromium || { $(AS_ROOT) apt-get update && $(AS_ROOT) apt-get install --yes chromium; }
	$(BIN)/pip install --quiet --constraint requirements.lock --no-build-isolation --editable ".[browser]"
	$(BIN)/pytest tests/report/browser

CONDA ?= $(shell command -v micromamba || command -v conda)
UCC := $(or $(DRYRANK_UCC),$(CURDIR)/build/ucc)

$(CURDIR)/build/ucc/lib/libucc.so.1:
	$(or $(CONDA),$(error installing UCC needs micromamba or conda)) create --quiet --yes \
		--prefix $(UCC) --override-channels --channel conda-forge ucc=1.8

test-ucc: install $(UCC)/lib/libucc.so.1
	DRYRANK_UCC=$(UCC) $(BIN)/pytest tests/ucc $(if $(SLOW),,-m "not slow")
	$(if $(SLOW),DRYRANK_UCC=$(UCC) $(BIN)/pytest --dryrank-hardware=ucc tests/behaviours)

WHEELS := build/wheels
# dryrank takes what is outside a site-packages for the user's own code.
SITE := build/gpu-python/site-packages

# These two need no .venv, and test-gpu no network: it runs on the torch that $(PYTHON) has.
test-gpu:
	@rm -rf $(SITE)
	@test ! -d $(WHEELS) || $(PYTHON) -m pip install --quiet --disable-pip-version-check \
		--no-index --no-deps --no-compile --no-cache-dir --target $(SITE) $(WHEELS)/*.whl
	@PYTHONPATH="$(CURDIR):$(abspath $(SITE))$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m tests.gpu.runner \
		$(if $(BACKEND),--backend $(BACKEND)) $(if $(BUDGET),--budget $(BUDGET)) \
		$(if $(LANES),--lanes $(LANES)) $(if $(RESULTS),--results "$(RESULTS)") $(CHECKS)

FOR_PYTHON ?= 3.12
FOR_CPU ?= x86_64
ALL_BUT_TORCH := import tomllib; \
	needs = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]; \
	print(*(need for need in needs if not need.startswith("torch")), sep="\n")

gpu-wheels:
	rm -rf $(WHEELS) && mkdir -p build
	$(PYTHON) -c '$(ALL_BUT_TORCH)' > $(WHEELS).txt
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --dest $(WHEELS) \
		--requirement $(WHEELS).txt --constraint requirements.lock \
		--only-binary :all: --implementation cp --python-version $(FOR_PYTHON) \
		$(foreach libc,2014 _2_17 _2_24 _2_27 _2_28,--platform manylinux$(libc)_$(FOR_CPU))
	@du -sh $(WHEELS)

compare: install
	$(BIN)/dryrank compare --backend gloo scenarios/

schema: install
	@for kind in scenario result; do \
		$(BIN)/dryrank schema $$kind > docs/$$kind.schema.json.new \
			&& mv docs/$$kind.schema.json.new docs/$$kind.schema.json || exit 1; \
	done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python tests/import_cycles.py

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# NCCL_MEASURED names the published timings against which the cost model is judged.
bench: install
	@missed=0; for file in benchmarks/*.py; do $(BIN)/python $$file || missed=1; done; exit $$missed

# Pins whatever is newest today, except torch. A CUDA build of torch pins its own libraries.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet torch==2.13.0 ".[dev]"
	build/lock/bin/pip freeze --exclude dryrank | grep -Ev '^(nvidia|cuda|triton)' \
		| sed 's/+cpu//' > requirements.lock

clean:
	rm -rf .venv build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
