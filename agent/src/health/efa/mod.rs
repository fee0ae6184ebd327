//! Elastic Fabric Adapter: its checks, and its software.

mod boot;
mod install;
mod judge;
mod release;

pub(super) use boot::Preparation;
pub use install::{Options, install};
pub(super) use judge::judge;
pub use release::{Request, Source};
