//! Queue messages: EventBridge events and Auto Scaling's own, bare or inside SNS.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::notice::{SPOT_NOTICE, parse_time};
use super::relayed::{Relayed, takes_instances_down};
use super::{Kind, Notice};

/// EC2 starts to terminate a Capacity Block's instances this long before its end.
const BLOCK_LEAD: SignedDuration = SignedDuration::from_mins(30);
/// And this much earlier still for UltraServers.
pub const ULTRASERVER_LEAD: SignedDuration = SignedDuration::from_mins(30);
/// SQS's own limit.
const SIZE_LIMIT: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Audience {
    Instances(Vec<String>),
    /// The notice stands for some instances, and is withdrawn for others.
    Divided {
        pending: Vec<String>,
        resolved: Vec<String>,
    },
    /// Every instance in this capacity reservation.
    Reservation(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(String);

type Parsed = Result<Option<(Audience, Relayed)>, Malformed>;

/// `None` for a well-formed message that is no notice.
pub fn parse(body: &str) -> Parsed {
    let mut message = json(body)?;
    if message["Type"] == "Notification" {
        message = json(text(&message, "Message")?)?;
    }
    if message.get("detail-type").is_some() {
        event(&message)
    } else if message["Event"]
        .as_str()
        .is_some_and(|event| event.starts_with("autoscaling:"))
    {
        // The test message, and notifications of what has already happened.
        Ok(None)
    } else if message.get("LifecycleTransition").is_some() {
        lifecycle(&message, time(&message, "Time")?)
    } else {
        Err(Malformed(
            "neither an EventBridge event nor an Auto Scaling message".into(),
        ))
    }
}

fn event(event: &Value) -> Parsed {
    let (detail, issued) = (&event["detail"], time(event, "time")?);
    let for_instance = |kind, word, deadline| {
        let audience = Audience::Instances(vec![instance(detail, "instance-id")?]);
        Ok(Some((
            audience,
            Relayed::new(Notice::new(kind, word, deadline), issued),
        )))
    };
    let action = detail["instance-action"].as_str().unwrap_or("terminate");
    match (text(event, "source")?, text(event, "detail-type")?) {
        ("aws.ec2", "EC2 Spot Instance Interruption Warning") => {
            let deadline = if action == "hibernate" {
                issued
            } else {
                issued + SPOT_NOTICE
            };
            for_instance(Kind::SpotInterruption, action, Some(deadline))
        }
        ("aws.ec2", "EC2 Instance Rebalance Recommendation") => {
            for_instance(Kind::Rebalance, "", None)
        }
        ("aws.ec2", "EC2 Instance State-change Notification") => match text(detail, "state")? {
            state @ ("stopping" | "stopped" | "shutting-down" | "terminated") => {
                for_instance(Kind::StateChange, state, Some(issued))
            }
            _ => Ok(None),
        },
        ("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning") => {
            let deadline =
                time(detail, "instance-termination-time").unwrap_or(issued + SPOT_NOTICE);
            for_instance(
                Kind::CapacityReservationInterruption,
                action,
                Some(deadline),
            )
        }
        (
            "aws.ec2",
            "Capacity Block Expiration Warning" | "Capacity Block Reservation Expiration Warning",
        ) => {
            // The warning comes ten minutes before the terminations.
            let deadline = time(detail, "end-date")
                .map_or(issued + SignedDuration::from_mins(10), |end| {
                    end - BLOCK_LEAD
                });
            let notice = Notice::new(Kind::CapacityBlockExpiry, "terminate", Some(deadline));
            Ok(Some((
                Audience::Reservation(identifier(detail, "capacity-reservation-id", "cr-")?),
                Relayed::new(notice, issued),
            )))
        }
        ("aws.autoscaling", "EC2 Instance-terminate Lifecycle Action") => lifecycle(detail, issued),
        ("aws.health", "AWS Health Event") => health(event, issued),
        _ => Ok(None),
    }
}

fn lifecycle(action: &Value, issued: Timestamp) -> Parsed {
    if text(action, "LifecycleTransition")? != "autoscaling:EC2_INSTANCE_TERMINATING" {
        return Ok(None);
    }
    let word = if action["Destination"] == "WarmPool" {
        "warm-pool"
    } else {
        "terminate"
    };
    let audience = Audience::Instances(vec![instance(action, "EC2InstanceId")?]);
    Ok(Some((
        audience,
        Relayed::new(Notice::new(Kind::AsgTerminate, word, None), issued),
    )))
}

fn health(event: &Value, issued: Timestamp) -> Parsed {
    let detail = &event["detail"];
    if detail["service"] != "EC2" || detail["eventTypeCategory"] != "scheduledChange" {
        return Ok(None);
    }
    let list = |value: &'_ Value| value.as_array().cloned().unwrap_or_default();
    let entities = list(&detail["affectedEntities"]);
    let ids = |names: Vec<&Value>| -> Vec<String> {
        let ids = names
            .into_iter()
            .filter_map(|name| name.as_str()?.rsplit('/').next());
        ids.filter(|id| is_identifier(id, "i-"))
            .map(Into::into)
            .collect()
    };
    let is_closed = detail["statusCode"] == "closed";
    // An instance that has been dealt with stays listed while the event is open for others.
    let named = |resolved: bool| {
        let chosen = entities
            .iter()
            .filter(|it| resolved == (it["status"] == "RESOLVED" && !is_closed));
        ids(chosen.map(|entity| &entity["entityValue"]).collect())
    };
    let (pending, resolved) = match entities.is_empty() {
        true => (ids(list(&event["resources"]).iter().collect()), Vec::new()),
        false => (named(false), named(true)),
    };
    let (audience, withdrawn) = match (pending.is_empty(), resolved.is_empty()) {
        (true, true) => return Ok(None),
        (true, false) => (Audience::Instances(resolved), true),
        (false, true) => (Audience::Instances(pending), is_closed),
        (false, false) => (Audience::Divided { pending, resolved }, false),
    };
    let code = text(detail, "eventTypeCode")?;
    if !takes_instances_down(code) {
        return Ok(None);
    }
    let notice = Notice::maintenance(
        text(detail, "eventArn")?,
        code,
        Some(time(detail, "startTime")?),
    );
    Ok(Some((
        audience,
        Relayed {
            notice,
            issued,
            withdrawn,
        },
    )))
}

fn json(text: &str) -> Result<Value, Malformed> {
    if text.len() > SIZE_LIMIT {
        return Err(Malformed(format!("larger than {SIZE_LIMIT} bytes")));
    }
    serde_json::from_str(text).map_err(|error| Malformed(format!("not JSON: {error}")))
}

fn text<'a>(object: &'a Value, key: &str) -> Result<&'a str, Malformed> {
    object[key]
        .as_str()
        .ok_or_else(|| Malformed(format!("no `{key}`")))
}

fn time(object: &Value, key: &str) -> Result<Timestamp, Malformed> {
    parse_time(text(object, key)?).ok_or_else(|| Malformed(format!("`{key}` is not a time")))
}

fn instance(object: &Value, key: &str) -> Result<String, Malformed> {
    identifier(object, key, "i-")
}

fn identifier(object: &Value, key: &str, prefix: &str) -> Result<String, Malformed> {
    let id = Some(text(object, key)?).filter(|id| is_identifier(id, prefix));
    id.map(Into::into)
        .ok_or_else(|| Malformed(format!("`{key}` is not an ID")))
}

/// A wildcard here would widen a DescribeInstances filter to other reservations.
fn is_identifier(id: &str, prefix: &str) -> bool {
    id.strip_prefix(prefix).is_some_and(|rest| {
        (1..=32).contains(&rest.len()) && rest.bytes().all(|b| b.is_ascii_alphanumeric())
    })
}
