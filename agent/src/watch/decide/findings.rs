//! From a series of checks to the node's health.
//!
//! One bad reading never evicts a pod: a hardware fault that a check finds
//! cordons at once, and condemns when the next check finds one too. Any other
//! trouble only ever cordons, and on a node in service only when it repeats.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::health::gate::GateVerdict;
use crate::health::{self, Check, Class, Status, gravest, xid};
use crate::host::state::Stored;
use crate::settings::Reason;
use crate::settings::health::OnFailure;

/// What the node's health calls for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeHealth {
    /// The node may take work.
    Fit,
    /// It has a fault, which the settings say only to report.
    Faulty(Fault),
    /// No new work; running pods stay.
    Quarantined(Fault),
    /// No new work, and running pods must go.
    Evacuating(Fault),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub reason: Reason,
    pub message: String,
    /// This machine is at fault, so another from the same image should do better.
    pub hardware: bool,
}

impl NodeHealth {
    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Fit => None,
            Self::Faulty(fault) | Self::Quarantined(fault) | Self::Evacuating(fault) => Some(fault),
        }
    }
}

/// What the checks have found. A hardware finding stands until the check that made it, which
/// `Check::name` names, has looked again. The kernel log's are in a ledger of their own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// When the gate that this goes on from gave its verdict.
    gate: Option<Timestamp>,
    cleared: Option<Timestamp>,
    /// Whether the gate or a check has looked in this boot.
    has_verdict: bool,
    /// The faults with which the node was told to join anyway.
    tolerated: Vec<String>,
    /// What the last check found.
    latest: Vec<Check>,
    /// Whether that is the first trouble after a clean check.
    first_trouble: bool,
    confirmed: Vec<Check>,
}

impl Stored for Findings {
    const FILE: &'static str = "health-verdict.json";
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    pub health: NodeHealth,
    /// The hardware fault for which the node is emptied.
    pub condemning: Option<Check>,
    /// That, or else a hardware fault for which the node is cordoned and that can wait.
    pub to_repair: Option<Check>,
    pub findings: Vec<Check>,
}

impl Findings {
    /// Goes on from a gate's verdict, and says whether that was new.
    pub fn follow(&mut self, gate: &GateVerdict, policy: OnFailure) -> bool {
        if self.gate.replace(gate.at) == Some(gate.at) {
            return false;
        }
        self.tolerated = gate
            .findings
            .iter()
            .filter(|_| policy == OnFailure::Join)
            .map(Check::key)
            .collect();
        self.latest = gate
            .findings
            .iter()
            .filter(|finding| finding.name != xid::NAME)
            .cloned()
            .collect();
        (self.has_verdict, self.first_trouble) = (true, false);
        self.confirmed
            .retain(|fault| !self.tolerated.contains(&fault.key()));
        true
    }

    pub fn checked(&mut self, checks: &[Check]) {
        let urgent: Vec<_> = checks
            .iter()
            .filter(|check| self.is_urgent(check))
            .cloned()
            .collect();
        // It need not be the same fault: two that take turns are no better than one.
        let is_repeat =
            !self.confirmed.is_empty() || self.latest.iter().any(|check| self.is_urgent(check));
        let is_found_again = |old: &Check| {
            checks
                .iter()
                .any(|new| new.is_finding() && new.key() == old.key())
        };
        let stands = |old: &Check| !is_found_again(old) && !disproves(checks, old);
        self.confirmed.retain(stands);
        if is_repeat {
            self.confirmed.extend(urgent);
        }
        let was_clean = self.has_verdict && self.latest.is_empty();
        let is_of_another_kind =
            |old: &Check| !is_blind(checks) && checks.iter().all(|new| new.name != old.name);
        self.latest.retain(|old| {
            stands(old)
                && (old.class == Some(Class::Deferred)
                    || old.is_urgent() && is_of_another_kind(old))
        });
        self.latest
            .extend(checks.iter().filter(|check| check.is_finding()).cloned());
        (self.has_verdict, self.first_trouble) = (true, was_clean && !self.latest.is_empty());
    }

    /// Carries out an operator's `clear`, once, and says whether it was new.
    /// A node that is out of service stays so until a check passes.
    pub fn clear(&mut self, at: Timestamp, out_of_service: bool) -> bool {
        if self.cleared.replace(at) == Some(at) {
            return false;
        }
        self.confirmed.clear();
        if out_of_service {
            self.latest = vec![Check::unknown(
                "verdict",
                Reason::VerdictCleared,
                "the faults were cleared by hand, and the next check decides",
            )];
            self.first_trouble = false;
        }
        true
    }

    /// Forgets what the settings say to ignore, however long ago it was found.
    pub fn ignore(&mut self, reasons: &[String]) {
        for findings in [&mut self.latest, &mut self.confirmed] {
            findings.retain(|finding| !reasons.contains(&finding.reason.to_string()));
        }
    }

    pub fn has_verdict(&self) -> bool {
        self.has_verdict
    }

    /// Whether the next check should come soon, to confirm or to clear.
    pub fn is_troubled(&self) -> bool {
        !self.latest.is_empty() || !self.confirmed.is_empty()
    }

    /// `logged` are the kernel log's faults, which need no second opinion.
    pub fn assess(&self, logged: &[Check], policy: OnFailure) -> Assessment {
        let mut findings: Vec<Check> = Vec::new();
        for finding in logged.iter().chain(&self.confirmed).chain(&self.latest) {
            if finding.is_finding() && !findings.iter().any(|known| known.key() == finding.key()) {
                findings.push(finding.clone());
            }
        }
        let condemning = gravest(
            logged
                .iter()
                .chain(&self.confirmed)
                .filter(|check| self.is_urgent(check)),
        )
        .cloned();
        let cordons = |finding: &&Check| {
            let deferred = finding.class == Some(Class::Deferred);
            self.is_urgent(finding)
                || (policy != OnFailure::Join && (deferred || !self.first_trouble))
        };
        let fault = |check: &Check, hardware| Fault {
            reason: check.reason,
            message: check.to_string(),
            hardware,
        };
        let health = match (&condemning, gravest(findings.iter().filter(cordons))) {
            (Some(check), _) => NodeHealth::Evacuating(fault(check, true)),
            (None, Some(check)) => {
                NodeHealth::Quarantined(fault(check, check.class == Some(Class::Deferred)))
            }
            (None, None) => NodeHealth::Fit,
        };
        let deferred = findings
            .iter()
            .filter(cordons)
            .find(|finding| finding.class == Some(Class::Deferred));
        Assessment {
            to_repair: condemning.as_ref().or(deferred).cloned(),
            health,
            condemning,
            findings,
        }
    }

    fn is_urgent(&self, check: &Check) -> bool {
        check.is_urgent() && !self.tolerated.contains(&check.key())
    }
}

/// Whether these checks looked where the fault was.
fn disproves(checks: &[Check], fault: &Check) -> bool {
    let looked = |check: &Check| check.name == fault.name && check.status != Status::Unsupported;
    !is_blind(checks) && checks.iter().any(looked)
}

/// Whether these checks may have missed something, as when the probe hung.
fn is_blind(checks: &[Check]) -> bool {
    checks.iter().any(|check| {
        check.status == Status::Unknown || (check.name == health::DRIVER && check.is_finding())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::health::Expected;

    fn clean() -> Check {
        Check::pass("ecc", "fine")
    }

    fn hung() -> Check {
        Check::unknown(health::DRIVER, Reason::DriverHung, "no answer")
    }

    /// Faults on different devices are different faults.
    fn fail(class: Class, device: &str) -> Check {
        Check::fail("ecc", class, Reason::NvidiaDoubleBitError, "seen").on(device)
    }

    fn after_gate(found: &[Check], policy: OnFailure) -> Findings {
        let mut findings = Findings::default();
        findings.follow(
            &GateVerdict {
                at: Timestamp::UNIX_EPOCH,
                findings: found.into(),
                expected: Expected::default(),
            },
            policy,
        );
        findings
    }

    /// One letter for the health after each check.
    fn course(gate: &[Check], policy: OnFailure, rounds: &[Check]) -> String {
        let mut findings = after_gate(gate, policy);
        let next = |check: &Check| {
            findings.checked(std::slice::from_ref(check));
            // Every step also survives a restart.
            findings = serde_json::from_value(serde_json::to_value(&findings).unwrap()).unwrap();
            match findings.assess(&[], policy).health {
                NodeHealth::Fit | NodeHealth::Faulty(_) => 'F',
                NodeHealth::Quarantined(_) => 'Q',
                NodeHealth::Evacuating(_) => 'E',
            }
        };
        rounds.iter().map(next).collect()
    }

    fn in_service(rounds: &[Check]) -> String {
        course(&[], OnFailure::Quarantine, rounds)
    }

    #[test]
    fn an_outage_cordons_when_it_repeats_and_clears_when_it_ends() {
        assert_eq!(
            in_service(&[hung(), clean(), hung(), hung(), hung(), clean()]),
            "FFFQQF"
        );
    }

    #[test]
    fn a_node_that_failed_the_gate_gets_no_benefit_of_the_doubt() {
        assert_eq!(
            course(&[hung()], OnFailure::Quarantine, &[hung(), clean()]),
            "QF"
        );
    }

    #[test]
    fn a_hardware_fault_needs_a_second_look_and_outlasts_a_blind_one() {
        let fault = || fail(Class::Reboot, "A");
        assert_eq!(
            in_service(&[fault(), clean(), fault(), fault(), hung(), clean()]),
            "QFQEEF"
        );
    }

    #[test]
    fn faults_that_take_turns_keep_the_node_condemned() {
        let (a, b) = (|| fail(Class::Reboot, "A"), || fail(Class::Replace, "B"));
        assert_eq!(in_service(&[a(), b(), a(), b()]), "QEEE");
    }

    #[test]
    fn joining_anyway_tolerates_the_gates_faults_but_not_new_hardware_faults() {
        let (old, new) = (
            || fail(Class::Replace, "Old"),
            || fail(Class::Reboot, "New"),
        );
        assert_eq!(
            course(
                &[old()],
                OnFailure::Join,
                &[old(), old(), hung(), hung(), new(), new()]
            ),
            "FFFFQE"
        );
    }

    #[test]
    fn a_logged_fault_condemns_at_once_unless_it_can_wait() {
        let findings = after_gate(&[], OnFailure::Quarantine);
        let health = |class| {
            findings
                .assess(&[fail(class, "Xid")], OnFailure::Quarantine)
                .health
        };
        assert!(matches!(health(Class::Reboot), NodeHealth::Evacuating(_)));
        assert!(matches!(
            health(Class::Deferred),
            NodeHealth::Quarantined(_)
        ));
    }

    #[test]
    fn a_passing_check_erases_no_failure_of_another_kind() {
        let other = |class| Check::fail("nvlink", class, Reason::NvidiaNVLinkError, "seen");
        let mended = || Check::pass("nvlink", "fine");
        assert_eq!(
            in_service(&[other(Class::Deferred), clean(), hung(), clean(), mended()]),
            "QQQQF"
        );
        assert_eq!(
            course(
                &[other(Class::Reboot)],
                OnFailure::Quarantine,
                &[clean(), mended()]
            ),
            "QF"
        );
        let rounds = [
            other(Class::Reboot),
            other(Class::Reboot),
            fail(Class::Reboot, "A"),
            clean(),
            mended(),
        ];
        assert_eq!(in_service(&rounds), "QEEEF");
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn only_repeated_hardware_faults_evict_and_a_clean_check_always_frees(
            rounds in prop::collection::vec(prop::sample::select(vec![
                clean(), hung(), fail(Class::Transient, "T"), fail(Class::Image, "I"),
                fail(Class::Deferred, "D"), fail(Class::Reboot, "R"), fail(Class::Replace, "X"),
            ]), 1..20),
        ) {
            for (index, health) in in_service(&rounds).chars().enumerate() {
                let repeated = rounds[..=index].windows(2).any(|pair| pair.iter().all(Check::is_urgent));
                prop_assert!(health != 'E' || repeated);
                prop_assert!(health == 'F' || rounds[index].is_finding());
                prop_assert!(health != 'F' || !rounds[index].is_urgent());
            }
        }
    }
}
