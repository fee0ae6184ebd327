# The package and the AMI. docs/ami.md is the manual.

.PHONY: package ami ami-preflight lint-packer test-image test-release package-tools

# x86_64 or arm64, a file of Packer variables, and an RPM that is already built.
ARCH ?= $(shell uname -m)
VARS ?=
RPM ?=

HOST_ARCH := $(shell uname -m)
RPM_ARCH = $(if $(filter arm64 aarch64,$(ARCH)),aarch64,$(if $(filter x86_64 amd64,$(ARCH)),x86_64,$(error ARCH must be x86_64 or arm64, not '$(ARCH)')))
OTHER_ARCH := $(filter-out $(HOST_ARCH),x86_64 aarch64)
OTHER_DEBIAN := $(if $(filter aarch64,$(OTHER_ARCH)),arm64,amd64)
EMULATOR := image-tests/tools/debian qemu-$(OTHER_ARCH):qemu-user /usr/$(OTHER_ARCH)-linux-gnu/lib/libc.so.6:libc6-$(OTHER_DEBIAN)-cross
BUILD_RPM = binary=$$(packer/package/compile $(RPM_ARCH)); rpm=$$(packer/package/build-rpm "$$binary" target/rpm)

package-tools: rust
	@image-tests/tools/debian rpmbuild:rpm readelf:binutils
	@[ $(RPM_ARCH) = $(HOST_ARCH) ] || $(EMULATOR)

package: package-tools ## Build the RPM into target/rpm; ARCH=arm64 cross-builds
	@$(BUILD_RPM); echo "$$rpm"

# The Makefile turns the metadata service off. Here the caller's own choice stands,
# since Packer and the AWS CLI may take their credentials from the machine's role.
AS_CALLER = AWS_EC2_METADATA_DISABLED=$(CALLERS_METADATA_DISABLED) PKR_VAR_manifest="$${PKR_VAR_manifest:-target/ami-manifest.json}"

ami: $(if $(RPM),,ami-preflight package-tools) ## Build the AMI in your AWS account; VARS=FILE sets Packer's variables, RPM=FILE skips the compile
ifeq ($(RPM),)
	@$(BUILD_RPM); $(AS_CALLER) packer/build "$$rpm" "$(VARS)"
else
	@[[ "$(origin ARCH)" != "command line" || "$(RPM)" == *.$(RPM_ARCH).rpm ]] || { echo "$(RPM) is not for ARCH=$(ARCH): give the other RPM, or leave ARCH out" >&2; exit 2; }
	@$(AS_CALLER) packer/build "$(RPM)" "$(VARS)"
endif

ami-preflight:
	@found=$$($(AS_CALLER) packer/preflight $(RPM_ARCH) "$(VARS)"); echo "Will build from $${found#* } in $${found% *}"

lint: lint-packer

lint-packer:
	tools=$$($(TOOLS) packer); CHECKPOINT_DISABLE=1 "$$tools/bin/packer" fmt -check -diff packer

test: test-image

test-image: lint-packer package-tools bench-tools compile ## Build the image with Packer against moto, and boot it
	$(SCENARIOS) image::

test-release: package-tools namespaces compile ## Try both RPMs and cargo install; slow, and not part of `make test`
	@$(EMULATOR)
	packer/package/check-release $(HOST_ARCH) $(OTHER_ARCH)
