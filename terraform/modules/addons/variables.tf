variable "eks_cluster_name" {
  description = "Name of the EKS cluster. The relay, cluster-autoscaler and the CSI drivers need its Pod Identity agent."
  type        = string
  nullable    = false
}

variable "kubernetes_version" {
  description = "Kubernetes version that cluster-autoscaler is to match. By default it is the cluster's."
  type        = string
  default     = null

  validation {
    condition     = var.kubernetes_version == null || can(regex("^1\\.[0-9]{2}$", var.kubernetes_version))
    error_message = "A Kubernetes version is a quoted major and minor, such as \"1.36\"."
  }
}

variable "nvidia_device_plugin" {
  description = "The plugin that advertises nvidia.com/gpu. values are further Helm values, as YAML documents."
  default     = {}
  nullable    = false

  type = object({
    enabled = optional(bool, true)
    version = optional(string, "0.20.0")
    values  = optional(list(string), [])
  })
}

variable "efa_device_plugin" {
  description = "The plugin that advertises vpc.amazonaws.com/efa. values are further Helm values, as YAML documents. Its image is in us-west-2, so in China and GovCloud set image.repository there."
  default     = { enabled = false }
  nullable    = false

  type = object({
    enabled = optional(bool, true)
    version = optional(string, "v0.5.30")
    values  = optional(list(string), [])
  })
}

variable "relay" {
  description = "The relay, with its queue, its role and an ECR repository for its image. Giving image makes no repository."
  default     = { enabled = false }
  nullable    = false

  type = object({
    enabled      = optional(bool, true)
    image        = optional(string)
    image_tag    = optional(string, "0.1.0")
    architecture = optional(string, "x86_64")
    replicas     = optional(number, 2)
  })

  validation {
    condition     = var.relay.replicas >= 1 && var.relay.replicas % 1 == 0 && contains(["x86_64", "arm64"], var.relay.architecture)
    error_message = "The relay's replicas are a whole number, 1 or more, and its architecture is x86_64 or arm64."
  }
}

variable "controller" {
  description = "The controller, which stops gangs as one and brakes health drains. A pod's gang is named by the first of gang_labels that it has. max_health_drains is a number of nodes, or a share such as 10%, the default, which always allows two. With the relay on, the controller runs in its place and reads its queue. image, image_tag, architecture and replicas default to the relay's."
  default     = { enabled = false }
  nullable    = false

  type = object({
    enabled           = optional(bool, true)
    gang_labels       = optional(list(string), [])
    max_health_drains = optional(string)
    image             = optional(string)
    image_tag         = optional(string)
    architecture      = optional(string)
    replicas          = optional(number)
  })

  validation {
    condition     = coalesce(var.controller.replicas, 1) >= 1 && coalesce(var.controller.replicas, 1) % 1 == 0 && (var.controller.architecture == null ? true : contains(["x86_64", "arm64"], var.controller.architecture))
    error_message = "The controller's replicas are a whole number, 1 or more, and its architecture is x86_64 or arm64."
  }

  validation {
    condition     = var.controller.max_health_drains == null || can(regex("^([1-9][0-9]{0,8}|([1-9][0-9]?|100)%)$", var.controller.max_health_drains))
    error_message = "max_health_drains is a whole number of nodes, 1 or more, or a whole percentage from 1% to 100%."
  }

  validation {
    condition = alltrue([
      for key in var.controller.gang_labels :
      can(regex("^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$", key)) && !can(regex("^[^/]{254,}/", key))
    ])
    error_message = "Each of gang_labels is a label's key without a value, such as jobset.sigs.k8s.io/jobset-name: an optional lower-case DNS name of at most 253 characters and '/', then at most 63 letters, digits, '-', '_' and '.' that start and end with a letter or digit."
  }
}

variable "cluster_autoscaler" {
  description = "cluster-autoscaler, with its role. version is the chart's, and image_tag follows the Kubernetes version. values are further Helm values, as YAML documents."
  default     = { enabled = false }
  nullable    = false

  type = object({
    enabled   = optional(bool, true)
    version   = optional(string, "9.59.0")
    image_tag = optional(string)
    values    = optional(list(string), [])
  })
}

variable "efs_csi_driver" {
  description = "The EFS CSI driver, as an EKS add-on. By default it has EKS's version for the cluster."
  type        = object({ enabled = optional(bool, true), version = optional(string) })
  default     = { enabled = false }
  nullable    = false
}

variable "fsx_csi_driver" {
  description = "The FSx for Lustre CSI driver, as an EKS add-on. By default it has EKS's version for the cluster."
  type        = object({ enabled = optional(bool, true), version = optional(string) })
  default     = { enabled = false }
  nullable    = false
}

variable "headroom" {
  description = "Spare units to keep free, by group. node_selector and node_taints are the outputs of node-group or karpenter. It launches nothing without cluster-autoscaler or Karpenter; with both, a pod that fits a group and the pool may get two nodes."
  default     = {}
  nullable    = false

  type = map(object({
    units         = number
    cpu           = optional(string, "0")
    memory        = optional(string, "0")
    gpus          = optional(number, 0)
    node_selector = map(string)
    node_taints   = optional(list(object({ key = string, value = optional(string, ""), effect = optional(string, "NoSchedule") })), [])
  }))

  validation {
    condition     = alltrue([for group in keys(var.headroom) : can(regex("^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$", group))])
    error_message = "A headroom key names a Deployment: at most 40 lower-case letters, digits and '-'."
  }

  validation {
    condition     = alltrue([for spare in var.headroom : spare.units >= 0 && spare.units % 1 == 0 && spare.gpus >= 0 && spare.gpus % 1 == 0])
    error_message = "Headroom's units and gpus are whole numbers, 0 or more."
  }

  validation {
    condition = alltrue([
      for spare in var.headroom : can(regex("^[0-9]+(\\.[0-9]+)?m?$", spare.cpu)) && can(regex("^(0|[0-9]+(\\.[0-9]+)?([KMGT]i|[kMGT]))$", spare.memory))
    ])
    error_message = "Headroom's cpu is such as 2 or 500m, and its memory has a unit, such as 8Gi."
  }

  validation {
    condition     = alltrue([for spare in var.headroom : length(spare.node_selector) > 0 && (spare.gpus > 0 || can(regex("[1-9]", "${spare.cpu}${spare.memory}")))])
    error_message = "Headroom needs a node_selector, and some cpu, memory or gpus to keep free."
  }
}

variable "tags" {
  description = "Tags for every AWS resource."
  type        = map(string)
  default     = {}
  nullable    = false
}
