//! NVIDIA's CUDA driver, loaded at run time. Any call can block for ever, so only a
//! [probe](super::probe) makes them.

#![allow(unsafe_code, reason = "the CUDA driver is a C library")]

mod calls;
mod context;
mod kernels;

use serde::{Deserialize, Serialize};

pub use calls::{Driver, code};
pub use context::{Buffer, Context};
pub use kernels::{ARITHMETIC_THREADS, Kernels, TENSOR_THREADS, TILE_BYTES};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("CUDA's driver library could not be loaded: {0}")]
    NoLibrary(String),
    /// `detail` is the error's name and the compiler's log, as far as the driver gives them.
    #[error("{function} gave CUDA error {code}{detail}")]
    Call {
        function: String,
        code: u32,
        detail: String,
    },
    /// A call said that it had worked, and its answer cannot be true.
    #[error("{0}")]
    Nonsense(String),
}

impl Error {
    pub fn code(&self) -> Option<u32> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }
}

type Result<T> = std::result::Result<T, Error>;
