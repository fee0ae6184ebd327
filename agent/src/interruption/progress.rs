//! How far a node has got with a notice, as the end of its condition's message says.
//! `fleet` reads that from agents of every release, so the words must stay as they are.

use super::Notice;

pub const IN_SERVICE: &str = "still in service";

pub fn message(notice: &Notice, progress: &str) -> String {
    format!("{notice}: {progress}")
}

pub fn in_message(message: &str) -> Option<&str> {
    Some(message.split_once(": ")?.1)
}

/// `blocked` names the pods whose eviction is refused.
pub fn of_drain(is_empty: bool, blocked: &[String]) -> String {
    match (is_empty, blocked) {
        (true, _) => "drained".into(),
        (false, []) => "draining".into(),
        (false, _) => format!("draining; eviction is refused for {}", blocked.join(", ")),
    }
}

/// The one word that `fleet status` shows; `None` unless the progress is a drain's.
pub fn drain_state(progress: &str) -> Option<&'static str> {
    match progress {
        "drained" => Some("drained"),
        "draining" => Some("draining"),
        _ => progress.starts_with("draining; ").then_some("blocked"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interruption::Kind;

    #[test]
    fn what_a_node_writes_is_read_back() {
        let notice = Notice::new(Kind::Rehearsal, "a: b", Some(jiff::Timestamp::UNIX_EPOCH));
        let blocked = ["team/job".to_owned()];
        for (progress, state) in [
            (of_drain(true, &blocked), Some("drained")),
            (of_drain(false, &[]), Some("draining")),
            (of_drain(false, &blocked), Some("blocked")),
            (IN_SERVICE.into(), None),
        ] {
            assert_eq!(in_message(&message(&notice, &progress)), Some(&*progress));
            assert_eq!(drain_state(&progress), state);
        }
    }
}
