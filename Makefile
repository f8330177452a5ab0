PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UNUSED := /tests/|/rllib/|/transformers/models/(?!auto/)
# These start neither Ray nor Prefect.
FAST := tests/test_*.py $(addprefix tests/,checkpoints controller node rank flow/artifacts devices/test_masks.py)
# The generated programs take as long as all other long tests, so they are spread over the cores.
PROGRAMS := tests/rank/test_loop_programs.py

.PHONY: install simgpu demo demo-simulated test test-fast test-long test-oldest test-newest test-pythons test-gpu benchmark chaos lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]' $(addprefix --constraint=,$(CONSTRAINTS))
	$(BIN)/python -W ignore -m compileall -qq -j0 -x '$(UNUSED)' $(VENV)/lib prefect_gpusafe || true # on all cores, unlike pip
	touch $@

# The demo contacts no other host, unless your Prefect profile or PREFECT_GPUSAFE_ADDRESS names one.
demo: install
	PREFECT_HOME="$${PREFECT_HOME:-$$HOME/.prefect}" LOOPBACK_NAMESPACE=0 tests/loopback $(BIN)/python flows/retrain.py $(ARGS)

# Building the simulated driver takes half a minute, which no test should have to wait for.
simgpu: install
	tests/simgpu/simgpu --python $(BIN)/python --gpus 0 -- true

# The README's example on 2 simulated GPUs, with a kill and a resume.
demo-simulated: simgpu
	tests/loopback tests/simgpu/simgpu --python $(BIN)/python --gpus 2 --set all.kernel_us=2000 -- $(BIN)/python tests/simgpu/readme_example.py

test: simgpu
	tests/loopback $(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

test-fast: install
	tests/loopback $(BIN)/pytest --numprocesses 3 -m 'not slow and not chaos and not long' --ignore-glob '*/test_loop*' $(FAST) $(ARGS)

# Packages whose state the loop must keep. They get a folder of their own, since DeepSpeed changes how others behave.
build/outside: | install
	$(BIN)/pip install --quiet --no-deps --target $@ bitsandbytes deepspeed torchao einops hjson ninja py-cpuinfo

# Programs that only the long tests need: another Python, Kubernetes' API server, and AMD's runtime.
build/conda:
	micromamba create --quiet --yes --prefix $@ --channel conda-forge python=3.11 kubernetes-server etcd hip-runtime-amd=6.3.3

test-long: simgpu build/outside build/conda
	tests/loopback $(BIN)/pytest --numprocesses 3 --dist loadfile -m 'long and not gpu' --ignore $(PROGRAMS) $(ARGS)
	tests/loopback $(BIN)/pytest --numprocesses auto --maxschedchunk 1 -m long $(PROGRAMS)

test-oldest:
	$(MAKE) test VENV=build/oldest CONSTRAINTS=tests/oldest.txt

# Prefect and Ray do not run on a later Python yet. Pip's own constraints are set aside, so that nothing is held back.
# There each rank with loader workers starts a fork server, which imports torch, so some tests take much longer.
test-newest:
	PIP_CONSTRAINT=/dev/null $(MAKE) test VENV=build/newest PYTHON=python3.14 ARGS='--timeout 900 $(ARGS)'

# The loop reads the interpreter's frames and bytecode, which differ in each release.
test-pythons:
	for version in 3.12 3.13 3.14; do \
		$(MAKE) install PYTHON=python$$version VENV=build/python$$version && \
		tests/loopback build/python$$version/bin/pytest -m 'not slow and not long' $(PROGRAMS) \
			$(addprefix tests/rank/test_,loop_variables.py loop_stops.py loop_in_process.py loop_set_up.py later_calls.py later_phases.py later_replays.py \
			longer_calls.py) $(ARGS) || exit; \
	done

test-gpu: install
	tests/loopback $(BIN)/pytest -m gpu $(ARGS)

$(VENV)/peers: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	touch $@

benchmark: $(VENV)/peers
	tests/loopback tests/simgpu/simgpu --gpus 8 --set all.link_mbps=25 -- $(BIN)/python benchmarks/run.py $(ARGS)

chaos: install
	tests/loopback tests/simgpu/simgpu --gpus 3 -- $(BIN)/python benchmarks/chaos.py $(ARGS)
	tests/loopback $(BIN)/pytest --numprocesses 2 -m chaos

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
