//! The checks, proofs, the kernel log, NVML's events, and what the gate and an operator have left about them.

use std::rc::Rc;

use tokio::sync::watch;

use super::{Inbox, TICK, ticks};
use crate::cluster::{Pod, PodList};
use crate::health::control::Orders;
use crate::health::gate::GateVerdict;
use crate::health::memory;
use crate::health::prove::ProofRecord;
use crate::health::xid::{Follower, Ledger};
use crate::host::Root;
use crate::settings::Settings;
use crate::watch::decide::{Event, Inquiry};
use crate::watch::world::Host;

pub async fn watch(
    host: &impl Host,
    root: &Root,
    inquiry: &watch::Sender<Inquiry>,
    settings: &watch::Sender<Rc<Settings>>,
    pods: &watch::Sender<PodList>,
    inbox: &Inbox,
    may_listen: bool,
) {
    let follower = host.follow_kernel_log().await;
    tokio::select! {
        () = follow(root, &follower, pods, inbox) => {}
        Err(_) = check(host, inquiry.subscribe(), settings, inbox) => {}
        Err(_) = prove(host, inquiry.subscribe(), settings, inbox) => {}
        Err(_) = listen(host, &follower, inquiry.subscribe()), if may_listen => {}
    }
}

/// A new kind of Xid is passed on at once, and repeats at the next tick.
async fn follow(root: &Root, follower: &Follower, pods: &watch::Sender<PodList>, inbox: &Inbox) {
    let mut ticks = ticks(TICK);
    let (mut gate, mut orders, mut log) = (None, None, None::<(Ledger, bool)>);
    let mut proof = None;
    loop {
        tokio::select! {
            _ = ticks.tick() => {}
            () = follower.news() => {}
        }
        // The gate writes its verdict last, so the record that is read after one is as new.
        let verdict = memory::recall::<GateVerdict>(root);
        inbox
            .send_new(&mut proof, ProofRecord::read(root), Event::Proof)
            .await;
        if let Some(verdict) = verdict {
            inbox.send_new(&mut gate, verdict, Event::Gate).await;
        }
        let given = Orders::read(root);
        let event = |(paused, clear)| Event::Operator { paused, clear };
        inbox
            .send_new(&mut orders, (given.is_paused(), given.clear), event)
            .await;

        for culprit in follower.new_culprits() {
            let pod = pods.borrow().by_uid.get(&culprit.pod_uid).map(Pod::id);
            inbox.send(Event::PodXid(culprit, pod)).await;
        }

        follower.ledger().obey(given.clear);
        let readable = follower.has_log();
        if !log
            .as_ref()
            .is_some_and(|(xids, was)| xids.has_same_events(&follower.ledger()) && *was == readable)
        {
            let xids = follower.ledger().clone();
            log = Some((xids.clone(), readable));
            inbox.send(Event::KernelLog { xids, readable }).await;
        }
    }
}

async fn check(
    host: &impl Host,
    mut inquiry: watch::Receiver<Inquiry>,
    settings: &watch::Sender<Rc<Settings>>,
    inbox: &Inbox,
) -> Result<(), watch::error::RecvError> {
    let mut done = 0;
    loop {
        let Inquiry {
            round, expected, ..
        } = inquiry.wait_for(|it| it.round > done).await?.clone();
        let settings = settings.borrow().clone();
        inbox
            .send(Event::Checked(host.inspect(&settings, &expected).await))
            .await;
        done = round;
    }
}

async fn prove(
    host: &impl Host,
    mut inquiry: watch::Receiver<Inquiry>,
    settings: &watch::Sender<Rc<Settings>>,
    inbox: &Inbox,
) -> Result<(), watch::error::RecvError> {
    loop {
        let expected = inquiry.wait_for(|it| it.prove).await?.expected.clone();
        let settings = settings.borrow().clone();
        let record = tokio::select! {
            record = host.prove(&settings, expected) => record,
            _ = inquiry.wait_for(|it| !it.prove) => continue,
        };
        inbox.send(Event::Proof(record)).await;
        // While one is still wanted, there is a try after each check.
        let round = inquiry.borrow().round;
        inquiry.wait_for(|it| it.round > round).await?;
    }
}

async fn listen(
    host: &impl Host,
    follower: &Follower,
    mut inquiry: watch::Receiver<Inquiry>,
) -> Result<(), watch::error::RecvError> {
    loop {
        inquiry.wait_for(|it| it.listen_to_nvml).await?;
        tokio::select! {
            () = host.listen_to_nvml(follower) => {}
            _ = inquiry.wait_for(|it| !it.listen_to_nvml) => continue,
        }
        // A listener that has ended gets another try with each check.
        let round = inquiry.borrow().round;
        inquiry.wait_for(|it| it.round > round).await?;
    }
}
