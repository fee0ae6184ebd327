# The controller runs from the relay's image. docs/gangs.md is the manual.

.PHONY: controller-image controller-push

controller-image: relay-image ## Build the controller's OCI image, which is the relay's, into target/relay-image

controller-push: relay-push ## Push that image to REPOSITORY
