//! What is kept of a condemnation, and what waits for it.

use serde_json::Value;

use super::*;
use crate::health::control::{Clear, Orders};
use crate::health::{Board, evidence, memory};

impl Node {
    /// Newest first.
    pub(super) fn evidence(&self) -> Vec<Value> {
        let files = evidence::files(&self.root).into_iter();
        files
            .map(|(_, text)| serde_json::from_str(&text.unwrap()).unwrap())
            .collect()
    }

    fn operate(&self, paused_until: Option<Timestamp>, clears: bool) {
        let sequence = self.kernel_log.borrow().last().map(|it| it.sequence);
        let clear = clears.then(|| Clear {
            at: self.now(),
            sequence,
        });
        memory::keep(
            &self.root,
            Orders {
                paused_until,
                clear,
            },
        )
        .unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_condemnation_is_recorded_once_with_the_serial_of_a_gpu_that_is_gone() {
    let mut node = Node::new("");
    node.boards.borrow_mut().push(Board {
        pci: "0000:53:00".into(),
        name: None,
        uuid: None,
        serial: Some("1650042".into()),
    });
    node.pass(5).await;
    node.boards.borrow_mut().clear();
    node.restart();
    node.log_xid(13);
    node.pass(20).await;
    assert!(node.evidence().is_empty());

    node.bug_report_time.set(seconds(20));
    node.log_xid(79);
    node.pass(5).await;
    node.log_xid(119);
    node.pass(30).await;
    node.restart();
    node.pass(30).await;
    let [kept] = &node.evidence()[..] else {
        panic!("{:?}", node.evidence());
    };
    assert_eq!(kept["fault"]["reason"], "NvidiaXID79Error");
    assert_eq!(kept["gpus"][0]["serial"], "1650042");
    assert_eq!(kept["kernel_log"].as_array().unwrap().len(), 3);
    assert_eq!(kept["bug_report"], "complete");
    assert_eq!(node.count(Act::BugReport), 1);
}

#[tokio::test(start_paused = true)]
async fn each_new_condemnation_is_recorded_and_the_last_three_stay() {
    let mut node = Node::new("");
    for code in [48, 62, 74, 79] {
        node.pass(15).await;
        node.log_xid(code);
        node.pass(15).await;
        node.operate(None, true);
    }
    let reasons: Vec<_> = node
        .evidence()
        .iter()
        .map(|it| it["fault"]["reason"].clone())
        .collect();
    assert_eq!(
        reasons,
        ["NvidiaXID79Error", "NvidiaXID74Error", "NvidiaXID62Error"]
    );
}

#[tokio::test(start_paused = true)]
async fn only_a_repair_waits_for_the_bug_report_and_not_for_ever() {
    for (takes, code, repair, not_before) in
        [(60, 48, Act::Reboot, 55), (9999, 79, Act::Replace, 130)]
    {
        let mut node = Node::new("health.repair = true");
        node.add_pod("job", 1);
        node.bug_report_time.set(seconds(takes));
        node.pass(5).await;
        node.log_xid(code);
        node.pass(5).await;
        assert!(node.is_cordoned() && node.stopped("job").is_some());
        node.pass(not_before - 5).await;
        assert_eq!(node.count(repair.clone()), 0);
        node.pass(30).await;
        assert_eq!((node.count(repair), node.evidence().len()), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_bug_report_that_ends_the_daemon_is_tried_twice() {
    let mut node = Node::new("");
    node.bug_report_time.set(seconds(100));
    node.log_xid(79);
    for _ in 0..4 {
        node.pass(15).await;
        node.restart();
    }
    assert_eq!(node.count(Act::BugReport), 2);
}

#[tokio::test(start_paused = true)]
async fn a_pause_puts_off_the_bug_report_alone() {
    let mut node = Node::new("");
    node.operate(Some(Timestamp::MAX), false);
    node.pass(5).await;
    node.log_xid(79);
    node.pass(15).await;
    assert_eq!((node.evidence().len(), node.count(Act::BugReport)), (1, 0));
    node.operate(None, false);
    node.pass(15).await;
    assert_eq!((node.evidence().len(), node.count(Act::BugReport)), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_kept_where_nothing_is_condemned() {
    for settings in ["drain.dry_run = true", "health.action = 'cordon'"] {
        let mut node = Node::new(settings);
        node.log_xid(79);
        node.pass(30).await;
        assert_eq!((node.evidence().len(), node.count(Act::BugReport)), (0, 0));
    }
}
