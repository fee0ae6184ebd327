# A release. CONTRIBUTING.md is the manual, and .github/workflows/release.yml runs these targets.

.PHONY: advisories release release-tag release-tools release-packages release-image release-sbom release-sums release-publish

override AGENT_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
export RELEASE_TAG ?= v$(AGENT_VERSION)
DIST := target/dist
# What the image holds for each architecture, which the bills of materials describe.
DIST_ROOTS := target/dist-roots
DIST_ARCHS := x86_64 aarch64
DIST_NAME := gpu-node-agent-$(AGENT_VERSION)
DIST_RPMS := $(DIST_ARCHS:%=$(DIST_NAME)-1.%.rpm)
DIST_FILES := $(DIST_RPMS) $(DIST_NAME).oci.tar $(DIST_ARCHS:%=$(DIST_NAME).%.cdx.json)

advisories: rust ## Check the crates against RustSec's advisories; OFFLINE=1 uses the copy in the cache
	tools=$$($(TOOLS) lint); timeout 900 "$$tools/bin/cargo-deny" --locked check $(if $(OFFLINE),--disable-fetch) advisories

release: release-tag release-packages release-image release-sbom release-sums ## Build a release's files into target/dist, on Debian 12

release-tag:
	@release/check-tag "$$RELEASE_TAG" $(AGENT_VERSION)

release-tools:
	@image-tests/tools/debian jq:jq readelf:binutils rpm2archive:rpm2cpio qemu-$(OTHER_ARCH):qemu-user

release-packages: release-tag
	rm -rf $(DIST) $(DIST_ROOTS)
	for arch in $(DIST_ARCHS); do $(MAKE) package ARCH=$$arch; done
	install -D -m 644 -t $(DIST) $(DIST_RPMS:%=target/rpm/%)

release-image: release-tag release-tools
	for arch in $(DIST_ARCHS); do release/lay-out $(DIST)/$(DIST_NAME)-1.$$arch.rpm $(DIST_ROOTS)/$$arch; done
	release/build-index $(AGENT_VERSION) $(DIST)/$(DIST_NAME).oci.tar $(DIST_ARCHS:%=$(DIST_ROOTS)/%)

release-sbom: release-tag release-tools
	for arch in $(DIST_ARCHS); do release/build-sbom $$arch $(DIST_ROOTS)/$$arch $(DIST)/$(DIST_NAME).$$arch.cdx.json; done

release-sums: release-tag
	cd $(DIST); sums=$$(sha256sum $(DIST_FILES)); echo "$$sums" | tee SHA256SUMS

release-publish: release-tag ## Push that image to REPOSITORY, and make the GitHub release of those files
	@[ -n "$(REPOSITORY)" ] || { echo "no repository: run make release-publish REPOSITORY=HOST/NAME" >&2; exit 2; }
	release/publish $(AGENT_VERSION) $(DIST) "$(REPOSITORY)"
