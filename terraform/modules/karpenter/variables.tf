variable "enabled" {
  description = "Whether to create anything."
  type        = bool
  default     = true
  nullable    = false
}

variable "eks_cluster_name" {
  description = "Name of the EKS cluster. It needs the Pod Identity agent, and a node that Karpenter does not manage."
  type        = string
  nullable    = false
}

variable "subnets" {
  description = "IDs of the subnets to launch in."
  type        = list(string)
  nullable    = false

  validation {
    condition     = !var.enabled || (length(var.subnets) > 0 && alltrue([for id in var.subnets : can(regex("^subnet-[0-9a-f]+$", id))]))
    error_message = "Give at least one subnet, each by an ID such as subnet-0123456789abcdef0."
  }
}

variable "tags" {
  description = "Tags for every resource. Unless instance_tags is set the instances get them too, and changing them then replaces every node."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "instance_tags" {
  description = "Tags for instances, disks and interfaces, in place of tags. Changing them replaces every node; setting them to the present tags does not."
  type        = map(string)
  default     = null
}

# The controller

variable "chart_version" {
  description = "Version of Karpenter's charts."
  type        = string
  default     = "1.14.1"
  nullable    = false
}

variable "replicas" {
  description = "Controller replicas. Each needs a node of its own."
  type        = number
  default     = 2
  nullable    = false

  validation {
    condition     = var.replicas >= 1 && var.replicas % 1 == 0
    error_message = "replicas is a whole number, 1 or more."
  }
}

variable "values" {
  description = "Further Helm values for the controller, as YAML documents."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "spot_handler" {
  description = "Who leads on a spot warning. The agent lets pods checkpoint; karpenter evicts at once, starts the replacement sooner, and avoids the interrupted spot pool for three minutes."
  type        = string
  default     = "agent"
  nullable    = false

  validation {
    condition     = contains(["agent", "karpenter"], var.spot_handler)
    error_message = "spot_handler is agent or karpenter."
  }
}

variable "node_repair" {
  description = "Let Karpenter replace nodes that report a fault, such as the agent's AcceleratedHardwareReady=False."
  type        = bool
  default     = false
  nullable    = false
}

# The NodePool

variable "name" {
  description = "Name of the NodePool and the EC2NodeClass. Changing it deletes all the pool's nodes at once."
  type        = string
  default     = "gpu"
  nullable    = false

  validation {
    condition     = can(regex("^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$", var.name))
    error_message = "The name has at most 63 lower-case letters, digits and '-'."
  }
}

variable "capacity_types" {
  description = "spot, on-demand or both. With both, Karpenter prefers spot."
  type        = list(string)
  default     = ["on-demand"]
  nullable    = false

  validation {
    condition     = length(var.capacity_types) > 0 && length(setsubtract(var.capacity_types, ["spot", "on-demand"])) == 0
    error_message = "capacity_types takes spot, on-demand or both."
  }
}

variable "instance_families" {
  description = "Instance families to choose from."
  type        = list(string)
  default     = ["g4dn", "g5", "g6"]
  nullable    = false

  validation {
    condition     = length(var.instance_families) > 0 && alltrue([for family in var.instance_families : can(regex("^[a-z][a-z0-9-]*$", family))])
    error_message = "Give at least one family, without a size: g4dn, not g4dn.xlarge. Sizes go in instance_sizes."
  }
}

variable "instance_sizes" {
  description = "Instance sizes to choose from. Empty allows all."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for size in var.instance_sizes : can(regex("^[a-z0-9-]+$", size))])
    error_message = "Give each size without its family: xlarge, not g4dn.xlarge."
  }
}

variable "zones" {
  description = "Availability zones to launch in. Empty allows those of all the subnets."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "architecture" {
  description = "x86_64 or arm64."
  type        = string
  default     = "x86_64"
  nullable    = false

  validation {
    condition     = contains(["x86_64", "arm64"], var.architecture)
    error_message = "architecture is x86_64 or arm64."
  }
}

variable "limits" {
  description = "Most that the pool's nodes may add up to, by Kubernetes resource."
  type        = map(string)
  default     = { "nvidia.com/gpu" = "8" }
  nullable    = false

  validation {
    condition     = alltrue([for quantity in var.limits : can(regex("^[0-9]+(\\.[0-9]+)?([KMGTP]i|[mkMGTP])?$", quantity))])
    error_message = "Each limit is a Kubernetes quantity, such as 8 or 512Gi."
  }
}

variable "consolidation" {
  description = "When nodes are removed. WhenEmptyOrUnderutilized also evicts running pods to pack them tighter."
  type        = object({ policy = optional(string, "WhenEmpty"), after = optional(string, "5m") })
  default     = {}
  nullable    = false

  validation {
    condition     = contains(["WhenEmpty", "WhenEmptyOrUnderutilized"], var.consolidation.policy) && can(regex("^(([0-9]+[smh])+|Never)$", var.consolidation.after))
    error_message = "The policy is WhenEmpty or WhenEmptyOrUnderutilized, and after is Never or a time such as 30s or 1h30m."
  }
}

# The nodes. Karpenter replaces the running ones when their AMI, disk, groups or user data change.

variable "node_labels" {
  description = "Kubernetes labels for the nodes."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "node_taints" {
  description = "Kubernetes taints for the nodes. Without one, any pending pod launches a GPU instance."
  type        = list(object({ key = string, value = optional(string, ""), effect = optional(string, "NoSchedule") }))
  default     = [{ key = "nvidia.com/gpu" }]
  nullable    = false
}

variable "ami_id" {
  description = "AMI to run. By default it is the newest from `make ami` at the time of the apply."
  type        = string
  default     = null
}

variable "ami_owners" {
  description = "Accounts in which to look for the AMI."
  type        = list(string)
  default     = ["self"]
  nullable    = false
}

variable "kubernetes_version" {
  description = "Kubernetes version of the AMI to look for. By default it is the cluster's."
  type        = string
  default     = null
}

variable "ebs_volume_size" {
  description = "Size of the encrypted root disk in GiB."
  type        = number
  default     = 200
  nullable    = false

  validation {
    condition     = var.ebs_volume_size >= 1 && var.ebs_volume_size % 1 == 0
    error_message = "ebs_volume_size is a whole number of GiB."
  }
}

variable "ebs_kms_key_arn" {
  description = "KMS key for the root disk. Karpenter is allowed to use it."
  type        = string
  default     = null

  validation {
    condition     = var.ebs_kms_key_arn == null || can(regex("^arn:[a-z-]+:kms:[a-z0-9-]+:[0-9]{12}:key/.", var.ebs_kms_key_arn))
    error_message = "ebs_kms_key_arn is a key's ARN, not an ID or an alias."
  }
}

variable "kms_key_arns" {
  description = "Further customer-managed keys that Karpenter is allowed to use: the AMI's, the account's default for EBS. Without that, instances end as they launch."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for arn in var.kms_key_arns : can(regex("^arn:[a-z-]+:kms:[a-z0-9-]+:[0-9]{12}:key/.", arn))])
    error_message = "Give each of kms_key_arns as a key's ARN, not an ID or an alias."
  }
}

variable "security_group_ids" {
  description = "Further security groups. In a cluster made by terraform-aws-eks, give its node_security_group_id, or pods cannot reach CoreDNS."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for id in var.security_group_ids : can(regex("^sg-[0-9a-f]+$", id))])
    error_message = "Give each security group by an ID such as sg-0123456789abcdef0."
  }
}

variable "attach_cluster_security_group" {
  description = "Whether the nodes get the cluster's primary security group. Turn it off where security_group_ids has the group that the cluster's other nodes use instead."
  type        = bool
  default     = true
  nullable    = false

  validation {
    condition     = var.attach_cluster_security_group || length(var.security_group_ids) > 0
    error_message = "Without the cluster's security group, the nodes need one in security_group_ids that reaches the API server."
  }
}

variable "metrics" {
  description = "Set this, even to {}, to serve the agent's metrics, and open their port to the cluster's security group and to from_security_group_ids."
  type        = object({ enabled = optional(bool, true), port = optional(number, 9092), from_security_group_ids = optional(list(string), []) })
  default     = { enabled = false }
  nullable    = false
}

variable "node_policy_arns" {
  description = "Further IAM policies for the nodes' role, as ARNs under names of your choice."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "create_access_entry" {
  description = "Whether to admit the nodes with an EKS access entry. Otherwise add the aws_auth_role output to aws-auth."
  type        = bool
  default     = true
  nullable    = false
}

variable "metadata_hop_limit" {
  description = "1 keeps pods without host networking from the node's credentials; 2 lets them have them."
  type        = number
  default     = 1
  nullable    = false

  validation {
    condition     = contains(range(1, 65), var.metadata_hop_limit)
    error_message = "metadata_hop_limit is a whole number from 1 to 64."
  }
}

variable "detailed_monitoring" {
  description = "Whether EC2 reports to CloudWatch every minute instead of every five, at a charge."
  type        = bool
  default     = false
  nullable    = false
}

variable "ssm" {
  description = "Whether Session Manager can reach the nodes."
  type        = bool
  default     = true
  nullable    = false
}

variable "health_on_failure" {
  description = "What becomes of a node whose GPUs fail at boot. Set stay-out: Karpenter ends a node that has not registered in 15 minutes, but keeps a quarantined one for ever. By default it is the agent's own, quarantine."
  type        = string
  default     = null

  validation {
    condition     = var.health_on_failure == null ? true : contains(["stay-out", "quarantine", "join"], var.health_on_failure)
    error_message = "health_on_failure is stay-out, quarantine or join."
  }
}

variable "user_script" {
  description = "A script that cloud-init runs as root at the first boot, before kubelet starts. It is sent as it is, and must start with #!."
  type        = string
  default     = ""
  nullable    = false
}

variable "extra_node_config" {
  description = "A NodeConfig document, as YAML. Karpenter merges its own over it."
  type        = string
  default     = ""
  nullable    = false
}

variable "agent_settings" {
  description = "Agent settings, as TOML."
  type        = string
  default     = ""
  nullable    = false
}
