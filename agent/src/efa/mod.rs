//! Elastic Fabric Adapter's software: installing it, and readying it at boot.

mod boot;
mod install;
mod release;

pub use boot::Preparation;
pub use install::{Options, install};
pub use release::{Request, Source};
