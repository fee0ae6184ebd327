# An attribute that is left out takes the default of the module that it is passed to.
#
# Every input of a module can be set from here, but for these:
#   node-group.name_prefix: a group's key is its name.
#   karpenter.enabled: leave karpenter unset instead.
#   interruption-queue.exclude_events: each queue has the events that its reader needs.
#   interruption-queue.retention_seconds: notices are kept for 300 s.

variable "region" {
  description = "AWS region."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^[a-z]+(-[a-z]+)+-[0-9]+$", var.region))
    error_message = "Give a region such as us-west-2, not a zone."
  }
}

variable "cluster_name" {
  description = "Name of the EKS cluster."
  type        = string
  nullable    = false
}

variable "create_cluster" {
  description = "Set this, even to {}, to create the cluster and its VPC. By default the cluster must exist."
  default     = null

  type = object({
    kubernetes_version  = optional(string)
    vpc_cidr            = optional(string)
    zones               = optional(list(string))
    public_access_cidrs = optional(list(string))
    system_nodes        = optional(object({ instance_type = optional(string), count = optional(number), max_count = optional(number) }))
    log_retention_days  = optional(number)
    oidc_provider       = optional(bool)
  })
}

variable "node_group_defaults" {
  description = "What every node group has, unless it says otherwise. Labels, tags, taints, policies and headroom are merged with the group's."
  default     = {}
  nullable    = false

  type = object({
    instance_type                 = optional(string)
    additional_instance_types     = optional(list(string))
    capacity_type                 = optional(string)
    min_size                      = optional(number)
    max_size                      = optional(number)
    desired_capacity              = optional(number)
    subnets                       = optional(list(string))
    zones                         = optional(list(string))
    efa                           = optional(bool)
    create_placement_group        = optional(bool)
    detailed_monitoring           = optional(bool)
    kubernetes_version            = optional(string)
    ami_id                        = optional(string)
    key_name                      = optional(string)
    security_group_ids            = optional(list(string))
    attach_cluster_security_group = optional(bool)
    ssm                           = optional(bool)
    create_access_entry           = optional(bool)
    metadata_hop_limit            = optional(number)
    ebs_encrypted                 = optional(bool)
    ebs_delete_on_termination     = optional(bool)
    ebs_volume_size               = optional(number)
    ebs_volume_type               = optional(string)
    ebs_iops                      = optional(number)
    ebs_throughput                = optional(number)
    ebs_kms_key_arn               = optional(string)
    launch_hook                   = optional(bool)
    max_drain_seconds             = optional(number)
    cluster_autoscaler            = optional(bool)
    agent_settings                = optional(string)
    extra_node_config             = optional(string)
    user_script                   = optional(string)
    warm_pool                     = optional(object({ size = optional(number), state = optional(string), reuse_on_scale_in = optional(bool) }))
    instance_refresh              = optional(object({ min_healthy_percentage = optional(number), max_healthy_percentage = optional(number) }))
    headroom                      = optional(object({ units = optional(number), cpu = optional(string), memory = optional(string), gpus = optional(number) }))
    node_labels                   = optional(map(string), {})
    node_taints                   = optional(list(object({ key = string, value = optional(string, ""), effect = optional(string, "NoSchedule") })), [])
    node_policy_arns              = optional(map(string), {})
    tags                          = optional(map(string), {})
    instance_tags                 = optional(map(string))
  })
}

variable "node_groups" {
  description = "Node groups by name. The attributes are the node-group module's, and zones and headroom. In a cluster created here, a group uses every private subnet unless zones names some; one with EFA takes the first zone."
  default     = {}
  nullable    = false

  type = map(object({
    instance_type                 = optional(string)
    additional_instance_types     = optional(list(string))
    capacity_type                 = optional(string)
    min_size                      = optional(number)
    max_size                      = optional(number)
    desired_capacity              = optional(number)
    subnets                       = optional(list(string))
    zones                         = optional(list(string))
    efa                           = optional(bool)
    create_placement_group        = optional(bool)
    detailed_monitoring           = optional(bool)
    kubernetes_version            = optional(string)
    ami_id                        = optional(string)
    key_name                      = optional(string)
    security_group_ids            = optional(list(string))
    attach_cluster_security_group = optional(bool)
    ssm                           = optional(bool)
    create_access_entry           = optional(bool)
    metadata_hop_limit            = optional(number)
    ebs_encrypted                 = optional(bool)
    ebs_delete_on_termination     = optional(bool)
    ebs_volume_size               = optional(number)
    ebs_volume_type               = optional(string)
    ebs_iops                      = optional(number)
    ebs_throughput                = optional(number)
    ebs_kms_key_arn               = optional(string)
    launch_hook                   = optional(bool)
    max_drain_seconds             = optional(number)
    cluster_autoscaler            = optional(bool)
    agent_settings                = optional(string)
    extra_node_config             = optional(string)
    user_script                   = optional(string)
    warm_pool                     = optional(object({ size = optional(number), state = optional(string), reuse_on_scale_in = optional(bool) }))
    instance_refresh              = optional(object({ min_healthy_percentage = optional(number), max_healthy_percentage = optional(number) }))
    headroom                      = optional(object({ units = optional(number), cpu = optional(string), memory = optional(string), gpus = optional(number) }))
    node_labels                   = optional(map(string), {})
    node_taints                   = optional(list(object({ key = string, value = optional(string, ""), effect = optional(string, "NoSchedule") })), [])
    node_policy_arns              = optional(map(string), {})
    tags                          = optional(map(string), {})
    instance_tags                 = optional(map(string))

    capacity_reservation = optional(object({ id = optional(string), resource_group_arn = optional(string) }))
    placement_group_name = optional(string)
  }))

  validation {
    condition     = alltrue([for name in keys(var.node_groups) : can(regex("^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$", name))])
    error_message = "A group's name has at most 40 lower-case letters, digits and '-'."
  }

  validation {
    condition = alltrue([
      for group in var.node_groups : can(coalesce(group.instance_type, var.node_group_defaults.instance_type)) && can(coalesce(group.max_size, var.node_group_defaults.max_size))
    ])
    error_message = "Each group needs an instance_type and a max_size, of its own or in node_group_defaults."
  }

  validation {
    condition = alltrue([
      for group in var.node_groups : group.headroom == null || try(group.headroom.units != null, false) || try(var.node_group_defaults.headroom.units != null, false)
    ])
    error_message = "A group's headroom needs units, of its own or in node_group_defaults."
  }

  # The node-group module checks this too, but can see new subnets only once they exist.
  validation {
    condition = alltrue([
      for group in var.node_groups :
      !coalesce(group.efa, var.node_group_defaults.efa, false) || group.subnets != null || length(try(coalesce(group.zones, var.node_group_defaults.zones), [])) <= 1
    ])
    error_message = "EFA traffic cannot leave an availability zone. Give each group with efa one zone."
  }

  validation {
    condition = var.create_cluster != null || alltrue([
      for group in var.node_groups : can(coalesce(group.subnets, var.node_group_defaults.subnets)) && !can(coalesce(group.zones, var.node_group_defaults.zones))
    ])
    error_message = "In an existing cluster each group needs subnets, of its own or in node_group_defaults. zones only chooses among those of create_cluster."
  }
}

variable "karpenter" {
  description = "Set this, even to {}, to install Karpenter with one GPU NodePool. The attributes are the karpenter module's, and headroom."
  default     = null

  type = object({
    subnets                       = optional(list(string))
    name                          = optional(string)
    chart_version                 = optional(string)
    values                        = optional(list(string))
    replicas                      = optional(number)
    spot_handler                  = optional(string)
    node_repair                   = optional(bool)
    capacity_types                = optional(list(string))
    instance_families             = optional(list(string))
    instance_sizes                = optional(list(string))
    zones                         = optional(list(string))
    architecture                  = optional(string)
    limits                        = optional(map(string))
    consolidation                 = optional(object({ policy = optional(string), after = optional(string) }))
    node_labels                   = optional(map(string))
    node_taints                   = optional(list(object({ key = string, value = optional(string), effect = optional(string) })))
    ami_id                        = optional(string)
    ebs_volume_size               = optional(number)
    ebs_kms_key_arn               = optional(string)
    kubernetes_version            = optional(string)
    security_group_ids            = optional(list(string))
    attach_cluster_security_group = optional(bool)
    ssm                           = optional(bool)
    create_access_entry           = optional(bool)
    metadata_hop_limit            = optional(number)
    node_policy_arns              = optional(map(string))
    detailed_monitoring           = optional(bool)
    instance_tags                 = optional(map(string))
    health_on_failure             = optional(string)
    user_script                   = optional(string)
    agent_settings                = optional(string)
    extra_node_config             = optional(string)
    headroom                      = optional(object({ units = number, cpu = optional(string), memory = optional(string), gpus = optional(number) }))
  })

  validation {
    condition     = var.karpenter == null || var.create_cluster != null || can(coalesce(var.karpenter.subnets, var.node_group_defaults.subnets))
    error_message = "In an existing cluster Karpenter needs subnets, of its own or in node_group_defaults."
  }

  validation {
    condition     = var.karpenter == null || !contains(keys(var.node_groups), "karpenter")
    error_message = "Beside Karpenter, no node group can be called karpenter. Rename the group."
  }
}

variable "addons" {
  description = "Which add-ons to install. By default the EFA plugin comes with the first group that has EFA. NAME_ATTRIBUTE sets an attribute of the addons module's NAME. gang_labels and max_health_drains are the controller's."
  default     = {}
  nullable    = false

  type = object({
    nvidia_device_plugin         = optional(bool, true)
    nvidia_device_plugin_version = optional(string)
    nvidia_device_plugin_values  = optional(list(string))

    efa_device_plugin         = optional(bool)
    efa_device_plugin_version = optional(string)
    efa_device_plugin_values  = optional(list(string))

    cluster_autoscaler           = optional(bool, false)
    cluster_autoscaler_version   = optional(string)
    cluster_autoscaler_image_tag = optional(string)
    cluster_autoscaler_values    = optional(list(string))

    relay              = optional(bool, false)
    relay_image        = optional(string)
    relay_image_tag    = optional(string)
    relay_architecture = optional(string)
    relay_replicas     = optional(number)

    controller              = optional(bool, false)
    controller_image        = optional(string)
    controller_image_tag    = optional(string)
    controller_architecture = optional(string)
    controller_replicas     = optional(number)
    gang_labels             = optional(list(string), [])
    max_health_drains       = optional(string)

    efs_csi_driver         = optional(bool, false)
    efs_csi_driver_version = optional(string)
    fsx_csi_driver         = optional(bool, false)
    fsx_csi_driver_version = optional(string)
  })

  validation {
    condition     = var.addons.controller || (var.addons.max_health_drains == null && length(var.addons.gang_labels) == 0)
    error_message = "gang_labels and max_health_drains do nothing without controller = true."
  }
}

variable "metrics" {
  description = "Set this, even to {}, to serve the agent's metrics on every GPU node, and open their port to the cluster alone. Karpenter replaces its nodes for it."
  type        = object({ enabled = optional(bool), port = optional(number), from_security_group_ids = optional(list(string)) })
  default     = null
}

variable "kms_key_arns" {
  description = "Customer-managed keys that launches need: the AMI's, the disks', the account's default for EBS. Auto Scaling and Karpenter are given their use."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "ami_owners" {
  description = "Accounts in which to look for the AMI."
  type        = list(string)
  default     = ["self"]
  nullable    = false
}

variable "tags" {
  description = "Tags for every resource. Unless instance_tags is set the instances get them too, and changing them then replaces nodes."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "instance_tags" {
  description = "Tags for instances, in place of tags and the groups' tags. Changing them replaces the system nodes, Karpenter's, and those of groups with instance_refresh."
  type        = map(string)
  default     = null
}
