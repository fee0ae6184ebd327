# The bench: its tools, its scenarios and the demo.

.PHONY: demo playground playground-tools bench-tools training-tools test-scenarios test-training

# Each scenario runs a control plane and a node, which want about a core and 1 GiB.
SCENARIOS := cargo test $(WORKSPACE) --test scenarios -- --test-threads=$(shell n=$$(nproc); echo $$((n < 2 ? 2 : n > 8 ? 8 : n)))

# Without the node's root the demo still runs, with no kubelet.
demo: rust namespaces ## Boot a node, run a job on it, and drain it on a spot notice
	@$(TOOLS) kubernetes >/dev/null
	@if [ "$$(id -u)" = 0 ]; then image-tests/tools/node-root >/dev/null || true; fi
	@$(MAKE) compile
	@image-tests/isolate "$(DEBUG)/demo"

playground: playground-tools compile ## Open a shell beside a real cluster, in which to follow the manual without AWS
	@image-tests/isolate "$(DEBUG)/playground"

playground-tools: namespaces
	@$(TOOLS) kubernetes >/dev/null
	@image-tests/tools/node-root >/dev/null
	@$(TOOLS) training >/dev/null
	@$(TOOLS) dns >/dev/null
	@image-tests/tools/debian rpmbuild:rpm strip:binutils

bench-tools: namespaces
	@$(TOOLS) kubernetes >/dev/null
	@$(TOOLS) moto >/dev/null
	@image-tests/tools/node-root >/dev/null
	@$(TOOLS) prometheus >/dev/null
	@image-tests/tools/promtool >/dev/null
	@image-tests/tools/debian faketime:faketime

test: test-scenarios

test-scenarios: training-tools compile ## Run the join, health and drain scenarios on the bench
	$(SCENARIOS) --skip terraform:: --skip image:: --skip training::long::

training-tools: bench-tools playground-tools

# One at a time, since each prints how long its job took to resume.
test-training: training-tools compile ## Run real PyTorch jobs through real drains, on CPU
	cargo test $(WORKSPACE) --test scenarios -- --test-threads=1 --nocapture training::

# Tests have no network, so NVIDIA's stub library and header have to be there before them.
.PHONY: nvml-tools
test-agent: nvml-tools
nvml-tools:
	@$(TOOLS) nvml >/dev/null
