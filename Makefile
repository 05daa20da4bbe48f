# The short way in: each target installs what it lacks. docs/building.md has the rest.
BUILD ?= build
CMAKE_ARGS ?=
PRODUCERS ?= ON
override export CHECKPOINT := $(value CHECKPOINT)
# Only from the command line, since shells and other programs have variables of these names.
override export MODEL := $(if $(filter command,$(origin MODEL)),$(value MODEL))
override export PROMPT := $(if $(filter command,$(origin PROMPT)),$(value PROMPT))

# Kernels for every GPU take many minutes to build. `run` leaves a folder that is already configured as it is.
NATIVE = -DBILLFISH_NATIVE=OFF
run: NATIVE = $(shell [ -e "$(BUILD)/CMakeCache.txt" ] || echo -DBILLFISH_NATIVE=ON)

.PHONY: program chat run wheel test lint checkpoint-exists test-packages producers configured built

program: checkpoint-exists
	@scripts/install-packages build
	cmake --preset release -B "$(BUILD)" $(NATIVE) $(CMAKE_ARGS)
	cmake --build "$(BUILD)" --target billfish billfish_program

chat:
	@scripts/install-packages build chat
	@scripts/chat "$(BUILD)/chat" $(CMAKE_ARGS)

run: program
	@scripts/check-and-time "$(BUILD)" "$$CHECKPOINT"

wheel:
	@scripts/install-packages build chat
	@CMAKE_ARGS='$(CMAKE_ARGS)' scripts/build-wheel "$(BUILD)-wheel" dist

test: producers built
	@scripts/run-tests "$(BUILD)"

lint: configured
	@scripts/install-packages lint
	@scripts/lint "$(BUILD)"

# Before the build, which takes minutes.
checkpoint-exists:
	@[ -z "$$CHECKPOINT" ] || [ -e "$$CHECKPOINT" ] || \
	  { printf 'CHECKPOINT is %s, which does not exist\n' "$$CHECKPOINT" >&2; exit 1; }

# The steps of test and lint. Under --jobs, downloads, the build and the linters overlap.
test-packages:
	@scripts/install-packages build test

producers: test-packages
	@[ "$(PRODUCERS)" = OFF ] || scripts/install-producers "$(BUILD)"
	@[ "$(PRODUCERS)" = OFF ] || scripts/install-engines "$(BUILD)"

configured: test-packages
	cmake --preset test -B "$(BUILD)" $(NATIVE) $(CMAKE_ARGS)

built: configured
	@scripts/install-cuobjdump "$(BUILD)"
	cmake --build "$(BUILD)"
