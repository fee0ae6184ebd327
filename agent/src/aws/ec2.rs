//! What EC2 knows about instances.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::query::List;
use super::{ApiError, Aws};

const DESCRIBE_INSTANCES: &str = "ec2:DescribeInstances";
/// With 200 instances on each, more than any reservation holds.
const MOST_PAGES: usize = 500;

pub struct Instance {
    pub id: String,
    pub instance_type: String,
}

/// What a node may need to know about itself.
#[derive(Default)]
pub struct Description {
    pub private_dns_name: Option<String>,
    pub image_id: Option<String>,
    /// Such as `spot`; none for an on-demand instance.
    pub lifecycle: Option<String>,
    pub tags: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Page {
    reservation_set: List<Reservation>,
    next_token: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reservation {
    instances_set: List<Described>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Described {
    instance_id: Option<String>,
    instance_type: Option<String>,
    private_dns_name: Option<String>,
    image_id: Option<String>,
    instance_lifecycle: Option<String>,
    tag_set: List<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tag {
    key: String,
    value: String,
}

impl Page {
    fn instances(self) -> impl Iterator<Item = Described> {
        let reservations = self.reservation_set.item.into_iter();
        reservations.flat_map(|reservation| reservation.instances_set.item)
    }
}

impl Aws {
    /// The instances that run in a capacity reservation or a Capacity Block.
    pub async fn instances_in_reservation(
        &self,
        reservation_id: &str,
    ) -> Result<Vec<Instance>, ApiError> {
        let (mut instances, mut token) = (Vec::new(), None::<String>);
        for _ in 0..MOST_PAGES {
            let mut parameters = vec![
                ("Filter.1.Name", "capacity-reservation-id"),
                ("Filter.1.Value.1", reservation_id),
                ("MaxResults", "200"),
            ];
            parameters.extend(token.as_deref().map(|token| ("NextToken", token)));
            let mut page: Page = self.ask_ec2(DESCRIBE_INSTANCES, &parameters).await?;
            token = page.next_token.take().filter(|token| !token.is_empty());
            instances.extend(page.instances().filter_map(|instance| {
                Some(Instance {
                    id: instance.instance_id?,
                    instance_type: instance.instance_type?,
                })
            }));
            if token.is_none() {
                return Ok(instances);
            }
        }
        Err(ApiError::not_yet(DESCRIBE_INSTANCES, "the list has no end"))
    }

    /// Just after launch, EC2 may have nothing to say yet.
    pub async fn describe_instance(&self, instance_id: &str) -> Result<Description, ApiError> {
        let parameters = [("InstanceId.1", instance_id)];
        let page: Page = self.ask_ec2(DESCRIBE_INSTANCES, &parameters).await?;
        let instance = page.instances().next().unwrap_or_default();
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let tags = instance.tag_set.item.into_iter();
        Ok(Description {
            private_dns_name: given(instance.private_dns_name),
            image_id: given(instance.image_id),
            lifecycle: given(instance.instance_lifecycle),
            tags: tags.map(|tag| (tag.key, tag.value)).collect(),
        })
    }

    /// The name under which EKS expects the node. EC2 fills it in some seconds
    /// after launch, so its absence is a transient error.
    pub async fn private_dns_name(&self, instance_id: &str) -> Result<String, ApiError> {
        let name = self.describe_instance(instance_id).await?.private_dns_name;
        name.ok_or_else(|| {
            ApiError::not_yet(
                DESCRIBE_INSTANCES,
                format!("{instance_id} has no private DNS name yet"),
            )
        })
    }
}
