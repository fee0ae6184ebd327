//! The cluster-side program, which has an identity of its own and runs on no node in particular.

pub mod relay;
