# The relay's image. docs/interruptions.md is the manual.

.PHONY: relay-image relay-push relay-tools

TAG ?= $(AGENT_VERSION)
RELAY_IMAGE := target/relay-image

relay-tools:
	@$(TOOLS) crane >/dev/null

test-scenarios: relay-tools

relay-image: build ## Build the relay's OCI image into target/relay-image
	agent/relay/build-image target/release/gpu-node-agent "gpu-node-agent-relay:$(TAG)" $(RELAY_IMAGE)

# crane reads Docker's credentials file; ECR's password is fetched if the AWS CLI is there.
relay-push: ## Push that image to REPOSITORY, with the agent's version as its tag
	@[ -n "$(REPOSITORY)" ] || { echo "no repository: run make relay-push REPOSITORY=HOST/NAME" >&2; exit 2; }
	@$(MAKE) relay-image
	@crane=$$($(TOOLS) crane)/bin/crane; repository="$(REPOSITORY)"; host=$${repository%%/*}; \
	if [[ $$host =~ \.dkr\.ecr\.([a-z0-9-]+)\. ]] && command -v aws >/dev/null; then \
		DOCKER_CONFIG=$$(mktemp -d); export DOCKER_CONFIG; trap 'rm -rf "$$DOCKER_CONFIG"' EXIT; \
		AWS_EC2_METADATA_DISABLED=$(CALLERS_METADATA_DISABLED) aws ecr get-login-password --region "$${BASH_REMATCH[1]}" | \
			"$$crane" auth login --username AWS --password-stdin "$$host"; \
	fi; \
	"$$crane" push $(RELAY_IMAGE) "$$repository:$(TAG)"
