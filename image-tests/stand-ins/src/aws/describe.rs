//! The calls that an [`Instance`] holds the answer to.

use serde_json::json;

use super::{Call, Reply};
use crate::instance::Instance;

/// `None` leaves the call to whoever stands behind this stand-in.
pub(super) fn answer(call: &Call, instance: &Instance, forwarding: bool) -> Option<Reply> {
    match call.action.as_str() {
        "DescribeInstances" => match call.param("InstanceId.1") {
            id if id == instance.instance_id => Some(instances(call, instance)),
            _ if forwarding => None,
            "" => Some(instances(call, instance)),
            id => {
                let message = format!("The instance ID '{id}' does not exist");
                let code = "InvalidInstanceID.NotFound";
                Some(Reply::error(call, 400, code, &message))
            }
        },
        "DescribeInstanceTypes"
            if forwarding && call.param("InstanceType.1") != instance.instance_type =>
        {
            None
        }
        "DescribeInstanceTypes" => Some(instance_types(call, instance)),
        "DescribeCluster" => Some(cluster(call, instance)),
        "DescribeNodegroup" => Some(node_group(call, instance)),
        _ => None,
    }
}

fn instances(call: &Call, instance: &Instance) -> Reply {
    let Instance {
        instance_id,
        instance_type,
        private_dns_name,
        local_ipv4,
        availability_zone,
        mac,
        ..
    } = instance;
    let tag = |(key, value)| format!("<item><key>{key}</key><value>{value}</value></item>");
    let tags: String = instance.tags.iter().map(tag).collect();
    let members = format!(
        "<reservationSet><item><instancesSet><item>\
         <instanceId>{instance_id}</instanceId>\
         <instanceType>{instance_type}</instanceType>\
         <instanceState><code>16</code><name>running</name></instanceState>\
         <privateDnsName>{private_dns_name}</privateDnsName>\
         <privateIpAddress>{local_ipv4}</privateIpAddress>\
         <placement><availabilityZone>{availability_zone}</availabilityZone></placement>\
         <networkInterfaceSet><item><macAddress>{mac}</macAddress>\
         <interfaceType>interface</interfaceType></item></networkInterfaceSet>\
         <tagSet>{tags}</tagSet>\
         </item></instancesSet></item></reservationSet>"
    );
    Reply::xml(call, &members)
}

fn instance_types(call: &Call, instance: &Instance) -> Reply {
    let Instance {
        instance_type,
        vcpus,
        nvidia_gpus,
        default_card_enis,
        ipv4_per_eni,
        ..
    } = instance;
    if instance.describe_instance_types_denied {
        let message = "You are not authorized to perform this operation.";
        return Reply::error(call, 403, "UnauthorizedOperation", message);
    }
    let asked = call.param("InstanceType.1");
    if asked != instance_type {
        let message = format!("The following supplied instance types do not exist: [{asked}]");
        return Reply::error(call, 400, "InvalidInstanceType", &message);
    }
    let memory_mib = instance.memory_gib * 1024;
    let gpus = match nvidia_gpus {
        0 => String::new(),
        count => format!(
            "<gpuInfo><gpus><item><manufacturer>NVIDIA</manufacturer>\
             <count>{count}</count></item></gpus></gpuInfo>"
        ),
    };
    let members = format!(
        "<instanceTypeSet><item>\
         <instanceType>{instance_type}</instanceType><hypervisor>nitro</hypervisor>\
         <vCpuInfo><defaultVCpus>{vcpus}</defaultVCpus></vCpuInfo>\
         <memoryInfo><sizeInMiB>{memory_mib}</sizeInMiB></memoryInfo>{gpus}\
         <networkInfo>\
         <maximumNetworkInterfaces>{default_card_enis}</maximumNetworkInterfaces>\
         <maximumNetworkCards>1</maximumNetworkCards>\
         <defaultNetworkCardIndex>0</defaultNetworkCardIndex>\
         <networkCards><item><networkCardIndex>0</networkCardIndex>\
         <maximumNetworkInterfaces>{default_card_enis}</maximumNetworkInterfaces>\
         </item></networkCards>\
         <ipv4AddressesPerInterface>{ipv4_per_eni}</ipv4AddressesPerInterface>\
         </networkInfo></item></instanceTypeSet>"
    );
    Reply::xml(call, &members)
}

fn cluster(call: &Call, instance: &Instance) -> Reply {
    let name = call.param("name");
    match &instance.describe_cluster {
        Some(cluster) if cluster["name"] == name => Reply::json(&json!({"cluster": cluster})),
        _ => {
            let message = format!("No cluster found for name: {name}.");
            Reply::error(call, 404, "ResourceNotFoundException", &message)
        }
    }
}

fn node_group(call: &Call, instance: &Instance) -> Reply {
    let name = call.param("nodegroupName");
    match &instance.describe_nodegroup {
        Some(group) if group["nodegroupName"] == name => Reply::json(&json!({"nodegroup": group})),
        Some(_) => {
            let message = format!("No node group found for name: {name}.");
            Reply::error(call, 404, "ResourceNotFoundException", &message)
        }
        None => {
            let message = "User is not authorized to perform: eks:DescribeNodegroup";
            Reply::error(call, 403, "AccessDeniedException", message)
        }
    }
}
