# Every target sets up .venv first. ARGS passes further options to the command.
PYTHON ?= python3
STRATEGY ?=
SEEDS ?= 4
TRIALS ?= 20

BIN := .venv/bin
LINKS := build/src
READY := .venv/.installed
PACKAGES := benchmark campaign cli common datasets inference reports strategies

# Without bytecode, every worker process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

option = $(if $($(2)),--$(1) '$(subst ','\'',$($(2)))')
STUDY_OPTIONS = $(call option,data,DATA) $(call option,learner,LEARNER) $(call option,strategy,STRATEGY) --seeds $(SEEDS) $(ARGS)

.PHONY: benchmark evidence report tune test lint perf perf-scale gpu-check slurm-test lock

benchmark: $(READY)
ifneq ($(DATASET)$(DATA),)
	$(BIN)/pathal run $(call option,dataset,DATASET) $(STUDY_OPTIONS)
else
	$(BIN)/pathal demo $(call option,learner,LEARNER) $(call option,strategy,STRATEGY) --seeds $(SEEDS) $(ARGS)
endif

evidence: $(READY)
	PATH='$(abspath $(BIN))':"$$PATH" evidence/run '$(DATA)'

report: $(READY)
ifneq ($(STUDY),)
	$(BIN)/pathal report '$(STUDY)' $(ARGS)
else
	for results in runs/*/results.csv; do $(BIN)/pathal report "$${results%/*}" $(ARGS) || exit; done
endif

tune: $(READY)
	$(BIN)/pathal tune $(call option,dataset,DATASET) --trials $(TRIALS) $(STUDY_OPTIONS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(LINKS) && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p pathal

perf: $(READY)
	$(BIN)/pip install -q --no-deps -r perf/requirements.txt
	$(BIN)/python perf/compare.py $(ARGS)

perf-scale: $(READY)
	$(BIN)/python perf/scale.py $(ARGS)

gpu-check: $(READY)
	$(BIN)/python perf/gpu_check.py $(ARGS)

slurm-test: $(READY)
	tests/slurm/loopback.sh $(BIN)/pytest tests/slurm

lock:
	uv pip compile -q pyproject.toml --all-extras --universal --python-version 3.15 --upgrade --no-header --no-annotate -o requirements.lock

$(READY): requirements.lock pyproject.toml | $(LINKS)/pathal
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --disable-pip-version-check --no-deps --no-compile -r requirements.lock
	$(BIN)/pip install -q --disable-pip-version-check --no-deps -e .
	touch $@

# Type checkers and editors cannot follow an editable install's import hook, so they get the
# packages as links in one folder named pathal.
$(LINKS)/pathal:
	mkdir -p $@
	for name in $(PACKAGES); do ln -s ../../../$$name $@/$$name; done
