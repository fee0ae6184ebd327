# The group

variable "eks_cluster_name" {
  description = "Name of the EKS cluster to join."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^[0-9A-Za-z][A-Za-z0-9_-]{0,99}$", var.eks_cluster_name))
    error_message = "Give the cluster's name, not its ARN: at most 100 letters, digits, '-' and '_'."
  }
}

variable "name" {
  description = "Name of the group. The Auto Scaling group is CLUSTER-NAME. By default it is name_prefix and a random suffix."
  type        = string
  default     = ""
  nullable    = false

  validation {
    condition     = can(regex("^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$", var.name))
    error_message = "The name becomes a label: at most 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit."
  }
}

variable "name_prefix" {
  description = "Start of the generated name, when name is empty."
  type        = string
  default     = "node-group"
  nullable    = false

  validation {
    condition     = can(regex("^[A-Za-z0-9][-A-Za-z0-9_.]{0,53}$", var.name_prefix))
    error_message = "The prefix becomes part of a label: at most 54 letters, digits, '-', '_' and '.', starting with a letter or digit."
  }
}

variable "subnets" {
  description = "IDs of the subnets to launch in. A subnet on an Outpost puts the group there."
  type        = list(string)
  nullable    = false

  validation {
    condition     = length(var.subnets) > 0 && alltrue([for id in var.subnets : can(regex("^subnet-[0-9a-f]+$", id))])
    error_message = "Give at least one subnet, each by an ID such as subnet-0123456789abcdef0."
  }
}

variable "min_size" {
  description = "Fewest nodes."
  type        = number
  default     = 1
  nullable    = false

  validation {
    condition     = var.min_size >= 0 && var.min_size % 1 == 0
    error_message = "min_size is a whole number, 0 or more."
  }
}

variable "max_size" {
  description = "Most nodes."
  type        = number
  nullable    = false

  validation {
    condition     = var.max_size >= var.min_size && var.max_size % 1 == 0
    error_message = "max_size is a whole number, no less than min_size (${var.min_size})."
  }
}

variable "desired_capacity" {
  description = "Nodes at creation; min_size by default. Later changes are ignored, so that an autoscaler can own it."
  type        = number
  default     = null

  validation {
    condition     = var.desired_capacity == null ? true : var.desired_capacity >= var.min_size && var.desired_capacity <= var.max_size && var.desired_capacity % 1 == 0
    error_message = "desired_capacity is a whole number from min_size (${var.min_size}) to max_size (${var.max_size})."
  }
}

variable "tags" {
  description = "Tags for every resource. Instances and their disks get them too, unless instance_tags is set."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "instance_tags" {
  description = "Tags for instances, disks and interfaces, in place of tags. With instance_refresh, changing them replaces every node."
  type        = map(string)
  default     = null
}

# Instances

variable "instance_type" {
  description = "EC2 instance type. It decides the AMI's architecture and the EFA interfaces."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]*\\.[a-z0-9-]+$", var.instance_type))
    error_message = "An instance type is a family and a size in lower case, such as g4dn.xlarge."
  }
}

variable "additional_instance_types" {
  description = "Further types to launch. Spot picks among all of them; on-demand tries them in order."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for type in var.additional_instance_types : can(regex("^[a-z][a-z0-9-]*\\.[a-z0-9-]+$", type))])
    error_message = "An instance type is a family and a size in lower case, such as g4dn.xlarge."
  }
}

variable "capacity_type" {
  description = "on-demand, spot or capacity-block. For a Capacity Block that has not begun, set min_size = 0."
  type        = string
  default     = "on-demand"
  nullable    = false

  validation {
    condition     = contains(["on-demand", "spot", "capacity-block"], var.capacity_type)
    error_message = "capacity_type is on-demand, spot or capacity-block."
  }
}

variable "capacity_reservation" {
  description = "The capacity reservation or Capacity Block to launch into, or a resource group of reservations."
  type        = object({ id = optional(string), resource_group_arn = optional(string) })
  default     = null

  validation {
    condition     = var.capacity_reservation == null ? true : (var.capacity_reservation.id == null) != (var.capacity_reservation.resource_group_arn == null)
    error_message = "Give capacity_reservation either an id or a resource_group_arn."
  }

  validation {
    condition     = var.capacity_type != "capacity-block" || try(var.capacity_reservation.id != null, false)
    error_message = "A Capacity Block needs its ID: set capacity_reservation = { id = \"cr-...\" }."
  }

  validation {
    condition     = var.capacity_type != "spot" || var.capacity_reservation == null
    error_message = "Spot instances cannot use a capacity reservation. Remove it, or change capacity_type."
  }

  validation {
    condition     = try(var.capacity_reservation.id == null, true) || length(var.additional_instance_types) == 0
    error_message = "A reservation holds one instance type. Remove additional_instance_types."
  }
}

variable "ami_id" {
  description = "AMI to run. By default it is the newest from `make ami` for the Kubernetes version and architecture."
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
  description = "Kubernetes version of the AMI to look for. By default it is the cluster's. Setting it holds the group back when the cluster is upgraded."
  type        = string
  default     = null
}

variable "detailed_monitoring" {
  description = "Whether EC2 reports to CloudWatch every minute instead of every five, at a charge."
  type        = bool
  default     = false
  nullable    = false
}

variable "efa" {
  description = "Attach every EFA interface that the type has, with a cluster placement group and a security group for EFA traffic."
  type        = bool
  default     = false
  nullable    = false
}

variable "placement_group_name" {
  description = "An existing placement group to launch in."
  type        = string
  default     = null

  validation {
    condition     = var.placement_group_name == null || var.capacity_type != "capacity-block"
    error_message = "A Capacity Block is already placed, and takes no placement group. Remove placement_group_name."
  }
}

variable "create_placement_group" {
  description = "Whether efa makes a placement group. It makes none for reserved capacity, or when placement_group_name is set."
  type        = bool
  default     = true
  nullable    = false
}

# The root disk

variable "ebs_encrypted" {
  description = "Whether the root disk is encrypted."
  type        = bool
  default     = true
  nullable    = false
}

variable "ebs_kms_key_arn" {
  description = "KMS key for the root disk. Put it in kms_key_arns too, unless its policy admits AWSServiceRoleForAutoScaling."
  type        = string
  default     = null

  validation {
    condition     = var.ebs_kms_key_arn == null || (var.ebs_encrypted && can(regex("^arn:[a-z-]+:kms:", var.ebs_kms_key_arn)))
    error_message = "ebs_kms_key_arn is the ARN of a KMS key, and needs ebs_encrypted = true."
  }
}

variable "kms_key_arns" {
  description = "Customer-managed keys that Auto Scaling is granted the use of: the root disk's, the AMI's, the account's default for EBS. Without that, instances end as they launch."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "ebs_volume_size" {
  description = "Size of the root disk in GiB."
  type        = number
  default     = 200
  nullable    = false

  validation {
    condition     = var.ebs_volume_size >= 1 && var.ebs_volume_size % 1 == 0
    error_message = "ebs_volume_size is a whole number of GiB."
  }
}

variable "ebs_volume_type" {
  description = "gp2, gp3, io1 or io2. By default it is gp3, or gp2 on an Outpost."
  type        = string
  default     = ""
  nullable    = false

  validation {
    condition     = contains(["", "gp2", "gp3", "io1", "io2"], var.ebs_volume_type)
    error_message = "ebs_volume_type is gp2, gp3, io1 or io2."
  }
}

variable "ebs_iops" {
  description = "Provisioned IOPS: optional for gp3, required for io1 and io2."
  type        = number
  default     = null

  validation {
    condition     = var.ebs_iops == null ? !startswith(var.ebs_volume_type, "io") : var.ebs_volume_type != "gp2" && var.ebs_iops >= 100
    error_message = "io1 and io2 disks need ebs_iops, of 100 or more, and gp2 disks take none."
  }
}

variable "ebs_throughput" {
  description = "Throughput of a gp3 disk in MiB/s."
  type        = number
  default     = null

  validation {
    condition     = var.ebs_throughput == null ? true : contains(["", "gp3"], var.ebs_volume_type) && var.ebs_throughput >= 125
    error_message = "ebs_throughput is 125 or more, and only for gp3 disks."
  }
}

variable "ebs_delete_on_termination" {
  description = "Whether the root disk is deleted with its instance."
  type        = bool
  default     = true
  nullable    = false
}

# Access

variable "key_name" {
  description = "EC2 key pair for SSH. No port is opened."
  type        = string
  default     = null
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

variable "ssm" {
  description = "Whether Session Manager can reach the nodes."
  type        = bool
  default     = true
  nullable    = false
}

variable "create_access_entry" {
  description = "Whether to admit the nodes with an EKS access entry. Otherwise add the aws_auth_role output to aws-auth, after a first apply with min_size = 0."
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

# The node

variable "node_labels" {
  description = "Kubernetes labels for the nodes."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "node_taints" {
  description = "Kubernetes taints for the nodes."
  type        = list(object({ key = string, value = optional(string, ""), effect = optional(string, "NoSchedule") }))
  default     = []
  nullable    = false
}

variable "extra_node_config" {
  description = "A NodeConfig document, as YAML, merged over the module's."
  type        = string
  default     = ""
  nullable    = false
}

variable "agent_settings" {
  description = "Agent settings, as TOML, merged over the module's."
  type        = string
  default     = ""
  nullable    = false
}

variable "user_script" {
  description = "A script that cloud-init runs as root at the first boot, before kubelet starts. It is sent as it is, and must start with #!."
  type        = string
  default     = ""
  nullable    = false
}

# Scaling

variable "launch_hook" {
  description = "Keep an instance out of service until the agent reports it healthy and Ready, and replace it if its hardware is bad."
  type        = bool
  default     = true
  nullable    = false
}

variable "max_drain_seconds" {
  description = "Longest drain before a scale-in goes ahead. By default it is the agent's own."
  type        = number
  default     = null

  validation {
    condition     = var.max_drain_seconds == null ? true : var.max_drain_seconds >= 30 && var.max_drain_seconds <= 28800 && var.max_drain_seconds % 1 == 0
    error_message = "max_drain_seconds is a whole number from 30 to 28800, which is as long as the termination hook can be extended."
  }
}

variable "warm_pool" {
  description = "Keep instances that have passed the GPU check beside the group. state is Stopped or Running."
  default     = null

  type = object({
    size              = optional(number, 1)
    state             = optional(string, "Stopped")
    reuse_on_scale_in = optional(bool, false)
  })

  validation {
    condition     = var.warm_pool == null ? true : contains(["Stopped", "Running"], var.warm_pool.state) && var.warm_pool.size >= 0 && var.warm_pool.size % 1 == 0
    error_message = "A warm pool's size is a whole number and its state is Stopped or Running. GPU instances cannot hibernate."
  }

  validation {
    condition     = var.warm_pool == null || (var.capacity_type == "on-demand" && length(var.additional_instance_types) == 0)
    error_message = "A warm pool needs on-demand capacity of one instance type."
  }

  validation {
    condition     = var.warm_pool == null || var.launch_hook
    error_message = "A warm pool needs launch_hook, or instances are stopped while they boot."
  }
}

variable "instance_refresh" {
  description = "Replace running nodes when the launch template changes. By default only new nodes get the change. The percentages default to 100 and 110, or to 90 and 100 in a reservation or on an Outpost."
  default     = null

  type = object({
    min_healthy_percentage = optional(number)
    max_healthy_percentage = optional(number)
  })

  validation {
    condition = var.instance_refresh == null ? true : (
      contains(range(0, 101), coalesce(var.instance_refresh.min_healthy_percentage, 100)) &&
      contains(range(100, 201), coalesce(var.instance_refresh.max_healthy_percentage, 100)) &&
      coalesce(var.instance_refresh.max_healthy_percentage, 100) - coalesce(var.instance_refresh.min_healthy_percentage, 100) <= 100
    )
    error_message = "min_healthy_percentage is 0 to 100, max_healthy_percentage is 100 to 200, and they differ by at most 100."
  }
}

variable "cluster_autoscaler" {
  description = "Tag the group so that cluster-autoscaler finds it and can scale it from zero."
  type        = bool
  default     = true
  nullable    = false
}
