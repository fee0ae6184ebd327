//! The only code that touches the operating system.

pub mod boot;
pub mod clock;
pub mod cloud_init;
pub mod console;
pub mod containers;
pub mod devices;
pub mod environment;
pub mod exposition;
pub mod heap;
pub mod http;
pub mod image;
pub mod installer;
pub mod journal;
pub mod lock;
pub mod notify;
pub mod process;
mod root;
pub mod state;
pub mod system;
pub mod systemd;

pub use root::Root;

/// Where the agent is installed on a node.
pub const BINARY: &str = "/usr/bin/gpu-node-agent";
