//! Which notices drain a node, and how the Node shows them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use bench::{Beside, Daemon, Gateway, Moto, Treatment};
use jiff::Timestamp;
use serde_json::{Value, json};
use stand_ins::{ALWAYS, Fault, Reply};

use super::*;
use crate::group::{calls, wait_calls};

const STOP: &str = "AWS_EC2_INSTANCE_STOP_SCHEDULED";

#[tokio::test]
async fn the_node_shows_the_notices_that_stand() -> Result<()> {
    side_by_side!(
        relayed_maintenance_ends_when_it_is_resolved,
        relayed_maintenance_ends_when_the_metadata_says_completed,
        an_end_of_support_is_no_maintenance,
        a_refused_cordon_hides_no_notice,
        a_refused_condition_keeps_back_no_cordon,
    )
}

#[tokio::test]
async fn a_controller_with_a_queue_relays_to_a_node() -> Result<()> {
    let bench = Bench::start().await?;
    let node = Beside::new(&bench, "a", "").await?;
    let controller = Relay::start_as("controller", &node).await?;
    let _daemon = watching(&node).await?;
    controller.deliver(STOP, soon(), "PENDING").await?;
    node.wait_cordoned(true).await
}

/// The relay, reading a queue that the node's stand-in for AWS serves.
struct Relay<'a> {
    node: &'a Beside,
    queue: Arc<Mutex<Vec<Value>>>,
    _process: Daemon,
}

impl<'a> Relay<'a> {
    async fn start(node: &'a Beside) -> Result<Self> {
        Self::start_as("relay", node).await
    }

    async fn start_as(subcommand: &str, node: &'a Beside) -> Result<Self> {
        let provider = format!("aws:///us-west-2a/{}", node.instance.instance_id);
        node.patch(json!({"spec": {"providerID": provider}}))
            .await?;
        let queue = Arc::<Mutex<Vec<Value>>>::default();
        let waiting = queue.clone();
        node.aws.on("ReceiveMessage", move |_| {
            Reply::json(&json!({"Messages": std::mem::take(&mut *waiting.lock().unwrap())}))
        });
        node.aws.on("DeleteMessage", |_| Reply::json(&json!({})));
        let long_poll = Fault::Delay(Duration::from_millis(500));
        node.aws.fail("ReceiveMessage", ALWAYS, long_poll);

        let url = format!("{}/111122223333/notices", node.aws.url());
        let mut command = node.command(&[subcommand, "--queue-url", &url]);
        command
            .envs(Moto::ENVIRONMENT)
            .env("KUBECONFIG", node.bench.admin_kubeconfig());
        let _process = node.bench.spawn(&named(node, "relay"), &command)?;
        Ok(Self {
            node,
            queue,
            _process,
        })
    }

    /// Sends an AWS Health event with this status for the instance, and waits until it is dealt with.
    async fn deliver(&self, code: &str, start: Timestamp, status: &str) -> Result<()> {
        let event = json!({
            "source": "aws.health",
            "detail-type": "AWS Health Event",
            "time": Timestamp::now(),
            "detail": {
                "service": "EC2",
                "eventArn": format!("arn:aws:health:us-west-2::event/EC2/{code}/{code}_1"),
                "eventTypeCode": code,
                "eventTypeCategory": "scheduledChange",
                "statusCode": "upcoming",
                "startTime": start.strftime("%a, %-d %b %Y %H:%M:%S GMT").to_string(),
                "affectedEntities": [{"entityValue": self.node.instance.instance_id, "status": status}],
            },
        });
        let deleted = calls(&self.node.aws, "DeleteMessage");
        let id = format!("message-{deleted}");
        let message = json!({"MessageId": id, "ReceiptHandle": id, "Body": event.to_string()});
        self.queue.lock().unwrap().push(message);
        wait_calls(&self.node.aws, "DeleteMessage", deleted + 1).await
    }
}

async fn relayed_maintenance_ends_when_it_is_resolved(node: &Beside) -> Result<()> {
    let (relay, start) = (Relay::start(node).await?, soon());
    let _daemon = watching(node).await?;
    relay.deliver(STOP, start, "PENDING").await?;
    node.wait_cordoned(true).await?;
    relay.deliver(STOP, start, "RESOLVED").await?;
    node.wait_cordoned(false).await?;
    node.wait_condition("NoNotice", "").await
}

async fn relayed_maintenance_ends_when_the_metadata_says_completed(node: &Beside) -> Result<()> {
    let (relay, start) = (Relay::start(node).await?, soon());
    let _daemon = watching(node).await?;
    relay.deliver(STOP, start, "PENDING").await?;
    node.wait_cordoned(true).await?;
    list_maintenance(node, start, "active");
    linger().await;
    ensure!(node.is_cordoned().await?);

    list_maintenance(node, start, "completed");
    node.wait_cordoned(false).await?;
    node.wait_condition("NoNotice", "").await
}

async fn an_end_of_support_is_no_maintenance(node: &Beside) -> Result<()> {
    let relay = Relay::start(node).await?;
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    relay
        .deliver("AWS_EC2_PLANNED_LIFECYCLE_EVENT", soon(), "PENDING")
        .await?;
    linger().await;
    ensure!(!node.is_cordoned().await?, "the node is cordoned");
    ensure_running(node, &job).await?;

    relay.deliver(STOP, soon(), "PENDING").await?;
    node.wait_stopping(&job).await.map(drop)
}

/// Refuses writes to the Node's path that ends so.
async fn refuse_writes(node: &Beside, ending: &str) -> Result<Gateway> {
    let gateway = Gateway::start(node).await?;
    let path = format!("/api/v1/nodes/{}{ending}", node.name);
    gateway.treat(Treatment::Refuse(403), move |request| {
        request.is_write() && request.path == path
    });
    Ok(gateway)
}

async fn a_refused_cordon_hides_no_notice(node: &Beside) -> Result<()> {
    let gateway = refuse_writes(node, "").await?;
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_verdict("InterruptionPending", "True", "SpotInterruption")
        .await?;
    node.wait_stopping(&job).await?;
    ensure!(!node.is_cordoned().await?);
    gateway.pass_all();
    node.wait_cordoned(true).await
}

async fn a_refused_condition_keeps_back_no_cordon(node: &Beside) -> Result<()> {
    let gateway = refuse_writes(node, "/status").await?;
    let _daemon = node.start(&["watch"])?;
    wait_until("a condition to be refused", || {
        !gateway.treated().is_empty()
    })
    .await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_cordoned(true).await?;
    gateway.pass_all();
    wait_drained(node).await
}
