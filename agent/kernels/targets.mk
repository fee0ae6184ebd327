# The proof's kernels. docs/prove.md is the manual.

.PHONY: kernels test-gpu cuda-tools lint-gpu-python

kernels: ## Compile agent/kernels/prove.cu to the PTX that the agent ships
	nvrtc=$$($(TOOLS) nvrtc); cd agent/kernels; ptx=$$("$$nvrtc/bin/python" to_ptx.py prove.cu); echo "$$ptx" >prove.ptx

test-gpu: ## Run check, prove and the metrics on this machine's real GPUs; AGENT=FILE skips the build
	@python3 image-tests/gpu/real_gpu.py
	@$(MAKE) namespaces $(if $(AGENT),,build)
	image-tests/isolate python3 image-tests/gpu/real_gpu.py "$(or $(AGENT),target/release/gpu-node-agent)"

test-agent: cuda-tools
cuda-tools:
	@$(TOOLS) cuda >/dev/null
	@$(TOOLS) nvrtc >/dev/null
	@image-tests/tools/debian nm:binutils

lint-python: lint-gpu-python
lint-gpu-python:
	tools=$$($(TOOLS) python-lint)/bin; folders=(agent/kernels image-tests/gpu); \
	"$$tools/ruff" format --no-cache --check "$${folders[@]}"; "$$tools/ruff" check --no-cache "$${folders[@]}"; \
	"$$tools/mypy" --strict --cache-dir "$(GPU_NODE_AGENT_CACHE)/mypy" "$${folders[@]}"
