# `make help` lists the targets. To use an environment that is already active: make test PYTHON=python

ifndef PYTHON
PYTHON := .venv/bin/python
SETUP := .venv/installed
BENCH_SETUP := .venv/bench-installed
LAB_SETUP := .venv/lab-installed
endif

# Values reach the shell through the environment, so that they stay text.
OPTIONS := SCALE ONLY OUT DEVICE PARTITION TIME GPUS
# Of these only SCALE is taken from the environment, where the other names often mean something else.
$(foreach name,$(OPTIONS),$(eval override $(name) := $(if $(filter command SCALE,$(origin $(name)) $(name)),$$(value $(name)))))
export $(OPTIONS)

.PHONY: help figures redraw lab claims verify paper test lint bench
.DEFAULT_GOAL := help

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-8s %s\n", $$1, $$2 }' Makefile

figures: $(SETUP) ## train and draw everything [SCALE=quick|full ONLY=mixture OUT=dir DEVICE=cpu SLURM=1]
	@$(PYTHON) -m minmax figures $${SCALE:+"--scale=$$SCALE"} $${ONLY:+"--only=$$ONLY"} $${OUT:+"--out=$$OUT"} \
	  $${DEVICE:+"--device=$$DEVICE"} $(if $(filter-out 0 no false,$(SLURM)),--slurm) \
	  $${PARTITION:+"--partition=$$PARTITION"} $${TIME:+"--time=$$TIME"} $${GPUS:+"--gpus=$$GPUS"}

redraw: $(SETUP) ## draw the shipped records again, without training [ONLY=mixture OUT=dir]
	@$(PYTHON) -m minmax figures --shipped $${ONLY:+"--only=$$ONLY"} $${OUT:+"--out=$$OUT"}

# JupyterLab saves automatically, so it gets copies. An existing copy, with the user's edits, is never replaced.
LAB_NOTEBOOKS := $(addprefix runs/notebooks/,$(notdir $(wildcard figures/*.ipynb tutorials/*.ipynb)))
vpath %.ipynb figures tutorials
runs/notebooks/%.ipynb: | %.ipynb
	@mkdir -p $(@D) && cp $| $@

# With this environment first on JUPYTER_PATH, its "python3" kernel takes precedence over the user's.
lab: $(LAB_SETUP) $(LAB_NOTEBOOKS) ## open copies of the notebooks in JupyterLab
	JUPYTER_PATH="$$($(PYTHON) -c 'import sys; print(sys.prefix)')/share/jupyter" \
	  $(PYTHON) -m jupyterlab --ServerApp.root_dir=. runs/notebooks/toys.ipynb

claims: $(SETUP) ## print the verdict on each claim, from the shipped records
	@$(PYTHON) -m minmax claims

verify: $(SETUP) ## replay the initial steps of shipped runs, and compare
	@$(PYTHON) -m minmax verify

paper: $(SETUP) ## build the report and the README's ledger, from the shipped records
	@$(PYTHON) -m minmax paper

test: $(SETUP) ## run the tests
	$(PYTHON) -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(SETUP) ## run ruff on everything and mypy on the source
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(BENCH_SETUP) ## time minmax beside plain PyTorch and JAX [ONLY=mixture]
	@$(PYTHON) -m benchmarks $${ONLY:+"$$ONLY"}

PYTHON_VERSION = $(shell cat .python-version)
VERSION_CHECK = import sys; sys.exit(sys.version_info < ($(subst .,$(COMMA),$(PYTHON_VERSION))))
COMMA := ,

# A .venv that has an older Python is replaced. Any other keeps its packages.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c '$(VERSION_CHECK)' 2> /dev/null || { \
	  for python in python3 python$(PYTHON_VERSION); do \
	    if $$python -c '$(VERSION_CHECK)' 2> /dev/null; then rm -rf .venv && $$python -m venv .venv; exit; fi; \
	  done; \
	  echo "minmax needs Python $(PYTHON_VERSION) or newer on the PATH, as python3 or python$(PYTHON_VERSION)." >&2; \
	  exit 1; }
	@$(PYTHON) -c 'import pip' 2> /dev/null || $(PYTHON) -m ensurepip
	@echo "Setting up .venv. PyTorch is a download of up to 3 GB."
	$(PYTHON) -m pip install --quiet -c constraints.txt -e ".[dev]"
	@touch $@

.venv/bench-installed .venv/lab-installed: .venv/%-installed: .venv/installed
	$(PYTHON) -m pip install --quiet -c constraints.txt -e ".[$*]"
	@touch $@
