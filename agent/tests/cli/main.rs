//! Tests that drive the real binary under a root folder.

mod health;
mod image;
mod interruptions;
mod join;
mod node;
mod proxies;
mod token;
