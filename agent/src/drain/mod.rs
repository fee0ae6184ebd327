//! Emptying the node: who has to go, a schedule for each pod, the steps that follow
//! from it, and the loop that carries them out.

mod by_hand;
mod local;
mod no_drain;
mod notice_file;
mod order;
mod requests;
mod roster;
mod run;
mod schedule;
#[cfg(test)]
mod simulation;
mod steps;

pub use by_hand::{ManualDrain, drain_now, preview, undo};
pub use order::{Deadline, DrainReason, Goal, HoldLimit, Order, Status};
pub use run::Drainer;
