//! The parsers against `tests/cases/events`, and against damaged copies of those payloads.

use std::path::PathBuf;

use jiff::Timestamp;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::Notice;
use super::lifecycle::Target;
use super::message::{self, Audience};
use super::metadata::{Feed, Reading};

fn read(name: &str) -> String {
    std::fs::read_to_string(
        PathBuf::from(env!("CARGO_MANIFEST_DIR"))
            .join("tests/cases/events")
            .join(name),
    )
    .unwrap()
}

fn expected() -> Value {
    serde_json::from_str(&read("expected.json")).unwrap()
}

fn context(key: &str) -> Timestamp {
    expected()["context"][key]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

/// What a payload comes to, in the words of `expected.json`.
fn outcome(source: &str, body: &str) -> Value {
    let describe = |notice: &Notice| {
        json!({
            "outcome": "notice", "kind": notice.kind, "deadline": notice.deadline, "event_id": notice.id,
            "action": notice.detail, "code": notice.detail, "state": notice.detail, "may_return": notice.detail == "warm-pool",
        })
    };
    if let Some(path) = source.strip_prefix("imds:") {
        let feed = Feed::ALL
            .into_iter()
            .find(|feed| feed.path().ends_with(path))
            .unwrap();
        let notices = match feed.parse(Some(body.as_bytes()), context("now")) {
            Ok(Reading::Notices(_, notices) | Reading::Maintenance(notices, _)) => notices,
            Ok(Reading::Target(target)) => target
                .and_then(|target| target.notice(true))
                .into_iter()
                .collect(),
            Err(_) => return json!({ "outcome": "invalid" }),
        };
        assert!(notices.len() <= 1, "{notices:?}");
        return notices
            .first()
            .map_or(json!({ "outcome": "ignore" }), describe);
    }
    match message::parse(body) {
        Err(_) => json!({ "outcome": "invalid" }),
        Ok(Some((audience, relayed))) if relayed.applies(context("boot_time"), context("now")) => {
            let mut outcome = describe(&relayed.notice);
            (outcome["instance_ids"], outcome["reservation_id"]) = match audience {
                Audience::Instances(ids) | Audience::Divided { pending: ids, .. } => {
                    (json!(ids), Value::Null)
                }
                Audience::Reservation(id) => (json!([]), json!(id)),
            };
            outcome
        }
        Ok(_) => json!({ "outcome": "ignore" }),
    }
}

#[track_caller]
fn assert_agrees(name: &str, actual: &Value, expected: &Value) {
    // Hooks are completed by name and instance ID, so the lifecycle token is not kept.
    let notes = [
        "source",
        "note",
        "unconfirmed",
        "compact_bytes",
        "for_self",
        "withdrawn_event_ids",
        "lifecycle",
    ];
    for (key, value) in expected.as_object().unwrap() {
        let about_self = key == "instance_ids" && expected["source"] != "sqs";
        if !notes.contains(&key.as_str()) && !about_self {
            assert_eq!(&actual[key], value, "{key} of {name}");
        }
    }
}

#[test]
fn every_payload_gives_its_outcome() {
    let cases = expected()["cases"].as_object().unwrap().clone();
    assert_eq!(cases.len(), 23);
    for (name, case) in cases {
        assert_agrees(
            &name,
            &outcome(case["source"].as_str().unwrap(), &read(&name)),
            &case,
        );
    }
}

#[test]
fn every_lifecycle_state_gives_its_outcome() {
    for (state, case) in expected()["target_lifecycle_state"]["cases"]
        .as_object()
        .unwrap()
    {
        assert_agrees(state, &outcome("imds:target-lifecycle-state", state), case);
    }
    assert_eq!(Target::WarmPool.notice(false), None);
}

#[test]
fn a_closed_health_event_withdraws_its_notice() {
    let (_, relayed) = message::parse(&read("eb-health-closed.json"))
        .unwrap()
        .unwrap();
    assert!(relayed.withdrawn && relayed.notice.id.starts_with("arn:aws:health:"));
}

#[test]
fn only_maintenance_that_is_still_coming_is_a_notice() {
    let parse = |code: &str, statuses: &[&str]| {
        let entities = statuses.iter().enumerate();
        let entities = entities.map(
            |(number, status)| json!({ "entityValue": format!("i-{number}"), "status": status }),
        );
        let mut event: Value = serde_json::from_str(&read("eb-health-closed.json")).unwrap();
        event["detail"]["statusCode"] = json!("upcoming");
        event["detail"]["eventTypeCode"] = json!(code);
        event["detail"]["affectedEntities"] = entities.collect();
        let parsed = message::parse(&event.to_string()).unwrap();
        parsed.map(|(audience, relayed)| (audience, relayed.withdrawn))
    };
    let (stop, first) = ("AWS_EC2_INSTANCE_STOP_SCHEDULED", || vec!["i-0".to_owned()]);
    assert_eq!(
        parse(stop, &["PENDING"]),
        Some((Audience::Instances(first()), false))
    );
    assert_eq!(
        parse(stop, &["RESOLVED"]),
        Some((Audience::Instances(first()), true))
    );
    let divided = Audience::Divided {
        pending: first(),
        resolved: vec!["i-1".into()],
    };
    assert_eq!(
        parse(stop, &["PENDING", "RESOLVED"]),
        Some((divided, false))
    );
    for code in [
        "AWS_EC2_PLANNED_LIFECYCLE_EVENT",
        "AWS_EC2_ULTRASERVER_MAINTENANCE_COMPLETED",
    ] {
        assert_eq!(parse(code, &["PENDING"]), None, "{code}");
    }
}

#[test]
fn garbage_is_no_notice_but_an_unreadable_time_does_not_hide_one() {
    for body in ["<html>", "{}", "[]", "null", r#"{"action":"none"}"#] {
        assert_eq!(
            outcome("imds:spot/instance-action", body)["outcome"],
            "invalid",
            "{body}"
        );
    }
    for time in ["soon", "9999-12-30T00:00:00Z"] {
        let body = json!({ "action": "stop", "time": time }).to_string();
        assert_eq!(
            outcome("imds:spot/instance-action", &body)["deadline"],
            "2027-03-02T10:02:05Z"
        );
    }
}

#[test]
fn a_reservation_id_cannot_be_a_wildcard() {
    let body = read("eb-capacity-block-expiry.json").replace("cr-0d0d000000000d004", "cr-*");
    assert_eq!(outcome("sqs", &body)["outcome"], "invalid");
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn a_damaged_payload_never_names_an_instance_that_it_does_not_hold(
        case in any::<prop::sample::Index>(), place in any::<prop::sample::Index>(), cut in 0..12usize, filler in "[0-9a-z\"{}:,-]{0,4}",
    ) {
        let cases = expected()["cases"].as_object().unwrap().clone();
        let (name, case) = cases.iter().nth(case.index(cases.len())).unwrap();
        let mut body = read(name);
        let start = place.index(body.len());
        body.replace_range(start..body.len().min(start + cut), &filler);
        for id in outcome(case["source"].as_str().unwrap(), &body)["instance_ids"].as_array().into_iter().flatten() {
            prop_assert!(body.contains(id.as_str().unwrap()));
        }
    }
}
