variable "package" {
  type        = string
  description = "The agent's RPM, from `make package`. Its name gives the agent's version and the architecture."

  validation {
    condition     = can(regex("gpu-node-agent-[0-9][^-/]*-[^-/]+\\.(x86_64|aarch64)\\.rpm$", var.package))
    error_message = "The package must be a file named gpu-node-agent-VERSION-RELEASE.ARCH.rpm, as `make package` writes it."
  }
}

variable "region" {
  type        = string
  description = "The region to build in, and of the AMI. The default is the AWS CLI's."
  default     = env("AWS_REGION")

  validation {
    condition     = can(regex("^[a-z]{2,4}(-[a-z]+)+-[0-9]+$", var.region))
    error_message = "There is no region, or a misspelled one. Set region, AWS_REGION or the AWS profile's region to one such as us-west-2."
  }
}

variable "kubernetes_version" {
  type        = string
  description = "The Kubernetes minor version. It picks the source AMI, and the image's kubelet must match it."
  default     = "1.34"

  validation {
    condition     = can(regex("^1\\.[3-9][0-9]$", var.kubernetes_version))
    error_message = "The Kubernetes version must be a minor version from 1.30 on, such as \"1.34\", in quotes."
  }
}

variable "source_ami" {
  type        = string
  description = "An AL2023 NVIDIA EKS AMI to start from. If it is empty, `make ami` looks up the one that AWS recommends."
  default     = ""

  validation {
    condition     = can(regex("^(ami-[0-9a-f]{8,17})?$", var.source_ami))
    error_message = "The source AMI must be an ID such as ami-0123456789abcdef0."
  }
}

variable "instance_type" {
  type        = string
  description = "The builder's type. It must have no GPU. Empty means m6i.large, or m6g.large for arm64."
  default     = ""

  validation {
    condition     = can(regex("^([a-z][a-z0-9-]*\\.[a-z0-9-]+)?$", var.instance_type))
    error_message = "The instance type must look like m6i.large."
  }
}

variable "subnet_id" {
  type        = string
  description = "The builder's subnet. Empty means one of the default VPC."
  default     = ""

  validation {
    condition     = can(regex("^(subnet-[0-9a-f]{8,17})?$", var.subnet_id))
    error_message = "The subnet must be an ID such as subnet-0123456789abcdef0."
  }
}

variable "security_group_ids" {
  type        = list(string)
  description = "The builder's security groups. Empty means a temporary one that admits SSH from ssh_cidrs."
  default     = []

  validation {
    condition     = can([for id in var.security_group_ids : regex("^sg-[0-9a-f]{8,17}$", id)])
    error_message = "Each security group must be an ID such as sg-0123456789abcdef0."
  }
}

variable "ssh_cidrs" {
  type        = list(string)
  description = "Where the temporary security group admits SSH from. Only the build's own key can sign in."
  default     = ["0.0.0.0/0"]

  validation {
    condition     = length(var.ssh_cidrs) > 0 && can([for cidr in var.ssh_cidrs : cidrhost(cidr, 0)])
    error_message = "Give at least one range, such as 203.0.113.7/32."
  }
}

variable "ssh_interface" {
  type        = string
  description = "How Packer reaches the builder: public_ip, private_ip, or session_manager with AWS's plugin installed."
  default     = "public_ip"

  validation {
    condition     = contains(["public_ip", "private_ip", "session_manager"], var.ssh_interface)
    error_message = "The SSH interface must be public_ip, private_ip or session_manager."
  }
}

variable "instance_profile" {
  type        = string
  description = "The name of an instance profile for the builder. Pulls from ECR and session_manager need one."
  default     = ""

  validation {
    condition     = can(regex("^[\\w+=,.@-]{0,128}$", var.instance_profile))
    error_message = "The instance profile must be a name, not an ARN."
  }
}

variable "endpoint_url" {
  type        = string
  description = "One address for every AWS API, in place of AWS's own. The default is AWS_ENDPOINT_URL."
  default     = env("AWS_ENDPOINT_URL")

  validation {
    condition     = can(regex("^(https?://\\S+)?$", var.endpoint_url))
    error_message = "The endpoint must be a URL that starts with https:// or http://."
  }
}

variable "efa_version" {
  type        = string
  description = "The EFA installer's version. Empty means the source AMI's, or the one that the agent pins if that is newer. The build never downgrades the source AMI's."
  default     = ""

  validation {
    condition     = can(regex("^([0-9]+\\.[0-9]+\\.[0-9]+)?$", var.efa_version))
    error_message = "The EFA version must have three numbers, such as 1.41.0."
  }
}

variable "efa_sha256" {
  type        = string
  description = "The SHA-256 of the EFA installer's archive. A version that the agent has no checksum for needs it."
  default     = ""

  validation {
    condition     = can(regex("^([0-9a-f]{64})?$", var.efa_sha256))
    error_message = "The EFA checksum must be 64 lower-case hexadecimal digits."
  }
}

variable "efa_install" {
  type        = string
  description = "minimal is the kernel module and rdma-core. full adds libfabric and MPI, which containers usually bring. If the agent has no checksum for the source AMI's release, full needs efa_version and efa_sha256."
  default     = "minimal"

  validation {
    condition     = contains(["minimal", "full"], var.efa_install)
    error_message = "The EFA install must be minimal or full."
  }
}

variable "efa_mirror" {
  type        = string
  description = "A base URL that serves the EFA installer's archive. Empty means AWS's own."
  default     = ""

  validation {
    condition     = can(regex("^(https?://\\S+)?$", var.efa_mirror))
    error_message = "The EFA mirror must be a URL that starts with https:// or http://."
  }
}

variable "images" {
  type        = list(string)
  description = "Container images to pull into the AMI, by full name."
  default     = []

  validation {
    condition     = can([for image in var.images : regex("^[a-z0-9-]+[.:][a-z0-9.:-]+/[a-z0-9._/-]+[:@][\\w.:@-]+$", image)])
    error_message = "Each image needs its registry and a tag or digest, such as docker.io/library/busybox:1.37."
  }
}

variable "extra_scripts" {
  type        = list(string)
  description = "Scripts of your own. They run as root, after the agent is installed and before the image is sealed and checked."
  default     = []

  validation {
    condition     = !contains(var.extra_scripts, "")
    error_message = "Each extra script must be the path of a file."
  }
}

variable "volume_size_gib" {
  type        = number
  description = "The root volume's size, and so the smallest that a node can have. Raise it to hold pulled images."
  default     = 20

  validation {
    condition     = var.volume_size_gib >= 20 && var.volume_size_gib <= 16384 && floor(var.volume_size_gib) == var.volume_size_gib
    error_message = "The volume size must be a whole number from 20 to 16384."
  }
}

variable "encrypted" {
  type        = bool
  description = "Whether the AMI's snapshot is encrypted. Sharing an encrypted AMI needs kms_key_id."
  default     = true
}

variable "kms_key_id" {
  type        = string
  description = "The ID, alias or ARN of the KMS key, which implies encrypted. Empty means the account's default key for EBS."
  default     = ""

  validation {
    condition     = can(regex("^((mrk-)?[0-9a-f-]{32,36}|alias/[\\w/-]+|arn:[a-z-]+:kms:\\S+)?$", var.kms_key_id))
    error_message = "The KMS key must be a key ID, alias/NAME or an ARN."
  }
}

variable "share_with" {
  type        = list(string)
  description = "Account IDs, and ARNs of organizations or organizational units, that may launch the AMI."
  default     = []

  validation {
    condition     = can([for who in var.share_with : regex("^([0-9]{12}|arn:[a-z-]+:organizations::[0-9]{12}:(organization|ou)/\\S+)$", who)])
    error_message = "Share with 12-digit account IDs, or with the ARN of an organization or organizational unit."
  }
}

variable "tags" {
  type        = map(string)
  description = "More tags for the AMI, its snapshot and the builder."
  default     = {}

  validation {
    condition     = length([for key in keys(var.tags) : key if can(regex("^(aws:|gpu-node-agent/)", key))]) == 0
    error_message = "Tags that start with aws: or gpu-node-agent/ are reserved."
  }
}

variable "manifest" {
  type        = string
  description = "Where to write the manifest. Each build adds an entry. `make ami` sets it to target/ami-manifest.json."
  default     = "manifest.json"

  validation {
    condition     = var.manifest != ""
    error_message = "The manifest must be the path of a file."
  }
}
