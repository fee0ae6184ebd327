//! Finds the cluster of a managed node group's instance.
//!
//! EKS adds nothing to the user data once a launch template names an AMI, but it
//! still tags the instance.

use std::time::Duration;

use anyhow::anyhow;
use tokio::time::{Instant, sleep, timeout};

use super::facts::Instance;
use super::input::Group;
use super::sources::Chosen;
use super::spec::{self, Spec};
use crate::aws::ec2::Description;
use crate::aws::{ApiError, Aws};
use crate::error::invalid;
use crate::retry::retry;

const CLUSTER_TAG: &str = "eks:cluster-name";
const GROUP_TAG: &str = "eks:nodegroup-name";
/// For one try, where the inputs may be completed in another way or are probably mistaken.
const GLANCE: Duration = Duration::from_secs(8);
const API_TIME_LIMIT: Duration = Duration::from_secs(60);
/// Tags may come a little after the instance.
const TAG_TIME_LIMIT: Duration = Duration::from_secs(12);
/// For an instance whose Auto Scaling group has a name like those that EKS gives.
const LONG_TAG_TIME_LIMIT: Duration = Duration::from_secs(120);

/// Why the tags gave no cluster.
#[derive(Debug, thiserror::Error)]
pub enum NotFound {
    #[error("this instance has no {CLUSTER_TAG} tag")]
    Untagged,
    #[error("the tags cannot be read: {0}")]
    Refused(String),
    #[error("the tags cannot be read yet: {0}")]
    Unreachable(String),
}

impl NotFound {
    /// Adds this cause to the `error` about what the inputs lack.
    pub fn explain(&self, error: &anyhow::Error) -> anyhow::Error {
        let message = format!(
            "{error:#}\nIn a managed node group with a custom AMI, EKS adds nothing to the user data, \
             so the node looks for its cluster in its tags; but {self}"
        );
        match self {
            // The run unit tries again.
            Self::Unreachable(_) => anyhow!(message),
            _ => invalid!("{message}"),
        }
    }
}

impl From<ApiError> for NotFound {
    fn from(error: ApiError) -> Self {
        match error.transient {
            true => Self::Unreachable(error.to_string()),
            false => Self::Refused(error.to_string()),
        }
    }
}

/// `unhurried` waits for AWS and for the tags.
pub async fn find(
    instance: &Instance,
    chosen: &Chosen,
    spec: &Spec,
    unhurried: bool,
) -> Result<Group, NotFound> {
    let search = search(instance, spec, unhurried);
    let group = match unhurried {
        true => search.await?,
        false => timeout(GLANCE, search)
            .await
            .map_err(|_| NotFound::Unreachable("AWS does not answer".into()))??,
    };
    let user_data = chosen.user_data.as_ref();
    if user_data.is_some_and(|data| data.mentions_bootstrap && !data.calls_bootstrap) {
        tracing::warn!(
            "EKS does not call /etc/eks/bootstrap.sh on a custom AMI, so what the user data puts \
             into it has no effect; end the script with a call of it"
        );
    }
    Ok(group)
}

async fn search(instance: &Instance, spec: &Spec, unhurried: bool) -> Result<Group, NotFound> {
    let identity = instance.identity().await;
    let identity = identity.map_err(|error| NotFound::Refused(format!("{error:#}")))?;
    let aws = Aws::new(&identity.region, &instance.imds).await;
    let time_limit = if unhurried {
        API_TIME_LIMIT
    } else {
        Duration::ZERO
    };
    let began = Instant::now();
    let (cluster, described) = loop {
        let described = retry(time_limit, || aws.describe_instance(&identity.instance_id)).await?;
        if let Some(cluster) = described.tags.get(CLUSTER_TAG) {
            break (cluster.clone(), described);
        }
        let wait = match described.tags.get("aws:autoscaling:groupName") {
            Some(name) if name.starts_with("eks-") => LONG_TAG_TIME_LIMIT,
            _ => TAG_TIME_LIMIT,
        };
        if !unhurried || began.elapsed() >= wait {
            return Err(NotFound::Untagged);
        }
        sleep(Duration::from_millis(fastrand::u64(1000..2000))).await;
    };

    let mut group = Group {
        labels: labels_of_eks(&described),
        cluster,
        ..Group::default()
    };
    let name = described.tags.get(GROUP_TAG);
    let answer = match name {
        Some(name) => match retry(time_limit / 5, || {
            aws.describe_node_group(&group.cluster, name)
        })
        .await
        {
            // The run phase has the time to learn them.
            Err(error) if error.transient && !unhurried => return Err(error.into()),
            answer => answer.map_err(|error| error.to_string()),
        },
        None => Err(format!("the instance has no {GROUP_TAG} tag")),
    };
    tracing::info!(
        cluster = group.cluster,
        node_group = name,
        "found the cluster in the instance's tags"
    );
    match answer {
        Ok(answer) => {
            group.labels.extend(answer.labels);
            group.taints = answer.taints;
        }
        Err(_) if gives_labels_and_taints(spec) => {}
        Err(error) => tracing::warn!(
            error,
            "joining without the node group's labels and taints; allow eks:DescribeNodegroup \
             in the node's role, or give them in a NodeConfig"
        ),
    }
    Ok(group)
}

/// Those that EKS gives every managed node, as far as the instance shows them.
fn labels_of_eks(instance: &Description) -> Vec<String> {
    let capacity = match instance.lifecycle.as_deref() {
        Some("spot") => "SPOT",
        Some("capacity-block") => "CAPACITY_BLOCK",
        _ => "ON_DEMAND",
    };
    let tag = |name: &str| instance.tags.get(name).map(String::as_str);
    let labels = [
        ("nodegroup", tag(GROUP_TAG)),
        ("nodegroup-image", instance.image_id.as_deref()),
        ("capacityType", Some(capacity)),
    ];
    let spell =
        |(name, value): (&str, Option<&str>)| Some(format!("eks.amazonaws.com/{name}={}", value?));
    labels.into_iter().filter_map(spell).collect()
}

fn gives_labels_and_taints(spec: &Spec) -> bool {
    let mut flags = spec.kubelet.flags.iter();
    flags.any(|flag| flag.name == "node-labels") && !spec::users_taints(&spec.kubelet).is_empty()
}
