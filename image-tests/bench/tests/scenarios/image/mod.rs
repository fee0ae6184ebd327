//! The AMI: built by Packer, checked, and booted.

mod acceptance;
mod build;
mod builder;
mod downloads;
mod factory;
mod life;
mod preflight;
