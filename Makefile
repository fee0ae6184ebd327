# Every target sets up what it needs. Tools and build products live in a cache
# outside the clone; `make help` lists the targets.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := help
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

export GPU_NODE_AGENT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpu-node-agent
export CARGO_TARGET_DIR ?= $(GPU_NODE_AGENT_CACHE)/target
CALLERS_METADATA_DISABLED := $(or $(AWS_EC2_METADATA_DISABLED),false)
export AWS_EC2_METADATA_DISABLED := true

# Selecting other packages changes the features, which recompiles dependencies.
WORKSPACE := --locked --workspace
TOOLS := image-tests/tools/install
DEBUG := $(CARGO_TARGET_DIR)/debug

.PHONY: help bench test-faults build compile lint lint-rust lint-crates lint-shell lint-workflows lint-python test test-agent rust namespaces

help: ## List the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 20

build: rust ## Build target/release/gpu-node-agent, stripped
	cargo build --locked --release --package gpu-node-agent
	@[ "$(CARGO_TARGET_DIR)" -ef target ] || install -D "$(CARGO_TARGET_DIR)/release/gpu-node-agent" target/release/gpu-node-agent

compile: rust
	@[ -x "$(DEBUG)/gpu-node-agent" ] || echo "Compiling. The first build takes about six minutes on two cores."
	cargo build $(WORKSPACE) --all-targets

lint: lint-rust lint-crates lint-shell lint-workflows lint-python ## Run the formatters and linters

lint-rust: rust
	cargo fmt --all --check
	cargo clippy $(WORKSPACE) --all-targets --all-features -- -D warnings

# A warning is an allowance in deny.toml that nothing needs any more.
lint-crates: rust
	tools=$$($(TOOLS) lint); "$$tools/bin/cargo-deny" --locked check --deny warnings licenses sources bans

lint-workflows:
	tools=$$($(TOOLS) lint); "$$tools/bin/actionlint" -shellcheck "$$tools/bin/shellcheck"

lint-shell:
	tools=$$($(TOOLS) lint); git grep --untracked -lzE '^#!/bin/(ba)?sh' -- ':!*.rs' ':!*.md' ':!*.tf' ':!*.hcl' ':!*/cases/*' ':!*/seeds/*' ':!*/fixtures/*.txt' | xargs -0 "$$tools/bin/shellcheck"

# The examples are checked against the types of the frameworks that they run with.
lint-python:
	tools=$$($(TOOLS) python-lint)/bin; frameworks=$$($(TOOLS) training); cd docs/examples; \
	"$$tools/ruff" format --no-cache --check .; "$$tools/ruff" check --no-cache .; \
	"$$tools/mypy" --strict --cache-dir "$(GPU_NODE_AGENT_CACHE)/mypy" --python-executable "$$frameworks/bin/python" .

test: test-agent ## Run every test

test-agent: compile namespaces ## Run the unit tests and those that drive the binary
	cargo test $(WORKSPACE) --lib --bins --test cli --test driver

test-faults: bench-tools compile ## Run the daemon's rules, 1,000 proofs, 200 fault runs and 200 of the brake on fresh seeds; `make test` has fixed ones
	DAEMON_SEED=$${DAEMON_SEED:-$$(date +%s)} DAEMON_CASES=$${DAEMON_CASES:-500} cargo test $(WORKSPACE) --lib watch::tests::rules -- --nocapture
	PROOF_SEED=$${PROOF_SEED:-$$(date +%s)} cargo test $(WORKSPACE) --test cli seeded_healthy_machines
	first=$$(date +%s); FAULT_SEEDS=$${FAULT_SEEDS:-$$first..$$((first + 200))} $(SCENARIOS) faults::seeded
	first=$$(date +%s); BRAKE_SEEDS=$${BRAKE_SEEDS:-$$first..$$((first + 200))} $(SCENARIOS) fleet::seeded

bench: bench-tools compile build ## Measure the release binary; NODEADM=PATH and AWS_CLI=PATH run those too
	@image-tests/tools/debian /usr/bin/time:time
	image-tests/isolate "$(DEBUG)/benchmarks" target/release/gpu-node-agent \
		$(if $(NODEADM),--nodeadm "$(NODEADM)") $(if $(AWS_CLI),--aws-cli "$(AWS_CLI)") $(if $(ONLY),--only "$(ONLY)")

# Cargo tells fresh from stale by modification time alone, so one checkout must
# not inherit what another one compiled of this workspace.
rust:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust 1.95 or newer from https://rustup.rs" >&2; exit 1; }
	@command -v cc >/dev/null || { echo "cc is missing: install a C compiler (apt-get install build-essential)" >&2; exit 1; }
	@if [ "$$(cat "$(CARGO_TARGET_DIR)/checkout" 2>/dev/null)" != "$(CURDIR)" ]; then \
		for profile in dev release; do \
			cargo clean --quiet --locked --profile $$profile -p gpu-node-agent -p bench -p stand-ins -p nvml-stand-in -p cuda-stand-in; \
		done; \
		mkdir -p "$(CARGO_TARGET_DIR)"; echo "$(CURDIR)" >"$(CARGO_TARGET_DIR)/checkout"; \
	fi

namespaces:
	@image-tests/tools/debian ip:iproute2 unshare:util-linux

include $(wildcard */targets.mk */*/targets.mk)
