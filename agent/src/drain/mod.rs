//! Emptying the node: who has to go, a schedule for each pod, the steps that follow
//! from it, and the loop that carries them out. A pod whose gang is going takes the same steps.

mod by_hand;
mod handlers;
mod lists;
mod local;
mod no_drain;
mod notice_file;
mod order;
mod pod_files;
mod requests;
mod roster;
mod round;
mod run;
mod schedule;
#[cfg(test)]
mod simulation;
mod steps;
mod telling;

pub use by_hand::{ManualDrain, drain_now, preview, undo};
pub use order::{Deadline, DrainReason, Goal, HoldLimit, Order, Status};
pub use run::Drainer;
