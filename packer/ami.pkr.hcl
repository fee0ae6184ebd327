# Turns AWS's AL2023 NVIDIA EKS AMI into ours. docs/ami.md is the manual.

# There is no required_plugins block, because it makes 1.9.5, the last release with
# the amazon plugin built in, go to the network for it.
packer {
  required_version = ">= 1.9.5"
}

locals {
  architecture = can(regex("aarch64\\.rpm$", var.package)) ? "arm64" : "x86_64"
  version      = regex("gpu-node-agent-([^-/]+)-[^-/]+$", var.package)[0]
  name         = "gpu-node-agent-${local.version}-${var.kubernetes_version}-${local.architecture}-${formatdate("YYYYMMDD-hhmmss", timestamp())}"
  builder_type = coalesce(var.instance_type, local.architecture == "arm64" ? "m6g.large" : "m6i.large")
  encrypted    = var.encrypted || var.kms_key_id != ""
  report       = "${var.manifest}.${local.name}.versions"

  # `preflight` looks this up, because Packer 1.9.5 has no data source for SSM.
  source_parameter = "/aws/service/eks/optimized-ami/${var.kubernetes_version}/amazon-linux-2023/${local.architecture}/nvidia/recommended/image_id"

  tags = merge({ Name = local.name }, var.tags, {
    "gpu-node-agent/version"            = local.version
    "gpu-node-agent/kubernetes-version" = var.kubernetes_version
  })

  # Values reach the scripts as variables, which Packer quotes.
  as_root = "chmod +x {{ .Path }} && sudo env {{ .Vars }} {{ .Path }}"
}

source "amazon-ebs" "node" {
  region                  = var.region
  custom_endpoint_ec2     = var.endpoint_url
  skip_metadata_api_check = var.endpoint_url != ""

  source_ami           = var.source_ami
  instance_type        = local.builder_type
  subnet_id            = var.subnet_id
  iam_instance_profile = var.instance_profile
  run_tags             = merge({ Name = "gpu-node-agent-builder" }, var.tags)

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  # The snapshot inherits this volume's encryption, which saves copying the AMI.
  launch_block_device_mappings {
    device_name           = "/dev/xvda"
    volume_type           = "gp3"
    volume_size           = var.volume_size_gib
    encrypted             = local.encrypted
    kms_key_id            = var.kms_key_id
    delete_on_termination = true
  }

  # EC2 refuses to share what the default key encrypts, but only at the end of the
  # build. With this set, Packer refuses at the start.
  encrypt_boot = local.encrypted && var.kms_key_id == "" && length(var.share_with) > 0 ? true : null

  ssh_username                          = "ec2-user"
  ssh_interface                         = var.ssh_interface
  temporary_key_pair_type               = "ed25519"
  associate_public_ip_address           = var.ssh_interface == "public_ip" ? true : null
  security_group_ids                    = var.security_group_ids
  temporary_security_group_source_cidrs = var.ssh_cidrs

  ami_name        = local.name
  ami_description = "EKS ${var.kubernetes_version} GPU node with gpu-node-agent ${local.version}"
  ami_users       = [for who in var.share_with : who if can(regex("^[0-9]+$", who))]
  ami_org_arns    = [for who in var.share_with : who if can(regex(":organization/", who))]
  ami_ou_arns     = [for who in var.share_with : who if can(regex(":ou/", who))]
  tags            = merge(local.tags, { "gpu-node-agent/source-ami" = "{{ .SourceAMI }}" })

  # A snapshot that holds large images can take longer than Packer waits by default.
  aws_polling {
    delay_seconds = 2
    max_attempts  = 3600
  }
}

build {
  sources = ["source.amazon-ebs.node"]

  provisioner "shell" {
    execute_command = local.as_root
    timeout         = "20m"
    script          = "${path.root}/scripts/prepare"
  }

  provisioner "file" {
    source      = var.package
    destination = "/tmp/gpu-node-agent.rpm"
  }

  provisioner "shell" {
    execute_command = local.as_root
    timeout         = "2h"
    scripts = concat(
      [for name in ["install", "pull-images"] : "${path.root}/scripts/${name}"],
      var.extra_scripts,
      ["${path.root}/scripts/seal"],
    )
    env = {
      EFA_VERSION = var.efa_version
      EFA_SHA256  = var.efa_sha256
      EFA_MIRROR  = var.efa_mirror
      EFA_INSTALL = var.efa_install
      IMAGES      = join(" ", var.images)
    }
  }

  # The last step that runs on the builder. If it fails, no AMI is made.
  provisioner "shell" {
    execute_command = local.as_root
    timeout         = "10m"
    script          = "${path.root}/../image-tests/acceptance"
    env = {
      EXPECT_AGENT      = local.version
      EXPECT_KUBERNETES = var.kubernetes_version
      EXPECT_EFA        = var.efa_version
      EXPECT_EFA_FULL   = var.efa_install == "full" ? "yes" : ""
      EXPECT_IMAGES     = join(" ", var.images)
      REPORT            = "/dev/shm/versions.json"
    }
  }

  provisioner "file" {
    direction   = "download"
    source      = "/dev/shm/versions.json"
    destination = local.report
  }

  post-processors {
    post-processor "manifest" {
      output      = var.manifest
      custom_data = local.tags
    }

    post-processor "shell-local" {
      script = "${path.root}/scripts/tag"
      env = {
        MANIFEST = var.manifest
        REPORT   = local.report
        ENDPOINT = var.endpoint_url
      }
      execute_command = ["/bin/sh", "-c", "{{ .Vars }} {{ .Script }}"]
    }
  }
}
