//! Scenarios that run on the bench.

mod daemon;
mod diagnosis;
mod faults;
mod fleet;
mod gangs;
mod group;
mod health;
mod image;
mod interruptions;
mod join;
mod machine;
mod manual;
mod metrics;
mod proxies;
mod security;
mod story;
mod takeover;
mod terraform;
mod training;
