# A first run in a real AWS account. docs/first-run.md is the manual.

.PHONY: first-run first-run-destroy first-run-tools test-first-run

# As for `make ami`, the caller's credentials may be those of the machine's role.
FIRST_RUN = AWS_EC2_METADATA_DISABLED=$(CALLERS_METADATA_DISABLED) exec first-run/run

first-run: ## Try the agent on one GPU node in your AWS account, then destroy it; says the cost and asks first
	@$(FIRST_RUN)

first-run-destroy: ## Remove what an earlier first run left
	@$(FIRST_RUN) destroy

test-first-run: first-run-tools bench-tools compile ## Run all of `make first-run` against moto and the bench; not part of `make test`
	$(SCENARIOS) --include-ignored --nocapture terraform::first_run::

test-terraform: first-run-tools
first-run-tools:
	@for set in terraform packer; do $(TOOLS) $$set >/dev/null; done
