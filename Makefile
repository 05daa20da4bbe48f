# The short way in: each target installs what it lacks. docs/building.md has the rest.
BUILD ?= build
CMAKE_ARGS ?=
PRODUCERS ?= ON
override export CHECKPOINT := $(value CHECKPOINT)

.PHONY: program run test lint
.NOTPARALLEL:

program:
	@scripts/install-packages build
	cmake --preset release -B "$(BUILD)" $(CMAKE_ARGS)
	cmake --build "$(BUILD)" --target billfish billfish_program

run: checkpoint-exists program
	@scripts/check-and-time "$(BUILD)" "$$CHECKPOINT"

# Before the build, which takes minutes.
.PHONY: checkpoint-exists
checkpoint-exists:
	@[ -z "$$CHECKPOINT" ] || [ -e "$$CHECKPOINT" ] || \
	  { printf 'CHECKPOINT is %s, which does not exist\n' "$$CHECKPOINT" >&2; exit 1; }

test:
	@scripts/install-packages build test
	@[ "$(PRODUCERS)" = OFF ] || scripts/install-producers "$(BUILD)"
	cmake --preset test -B "$(BUILD)" $(CMAKE_ARGS)
	@scripts/install-cuobjdump "$(BUILD)"
	cmake --build "$(BUILD)"
	@scripts/run-tests "$(BUILD)"

lint:
	@scripts/install-packages build test lint
	cmake --preset test -B "$(BUILD)" $(CMAKE_ARGS)
	@scripts/lint "$(BUILD)"
