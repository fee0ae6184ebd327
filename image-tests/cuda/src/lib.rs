//! A stand-in for the CUDA driver.
//!
//! Built as a shared library, this crate is a libcuda that interprets PTX on
//! the CPU, for the GPUs in the JSON file that [`SCENARIO_VARIABLE`] names. As a
//! Rust library it offers [`Machine`], which writes that file.
//!
//! It knows the scalar integer and float instructions, global memory, atomics
//! and `wmma` from f16 into f32. It refuses anything else, such as shared memory
//! or a call, with `CUDA_ERROR_INVALID_PTX` and a log that names the line.

#![allow(
    unsafe_code,
    reason = "it stands in for a C library, and takes its callers' pointers"
)]

pub mod code;
mod driver;
pub mod exports;
mod interpret;
mod machine;
mod memory;
mod ptx;
mod random;

use std::path::PathBuf;

pub use machine::{Fault, Gpu, Machine};

/// The environment variable that holds the path of the scenario file, which `cuInit` reads.
pub const SCENARIO_VARIABLE: &str = "CUDA_STAND_IN_SCENARIO";

/// The shared library that cargo built along with the running program.
///
/// # Panics
///
/// If it has not been built.
pub fn library() -> PathBuf {
    let program = std::env::current_exe().expect("the running program has a path");
    let folder = program.parent().expect("a program lies in a folder");
    [folder.join("deps"), folder.to_owned()]
        .into_iter()
        .map(|folder| folder.join("libcuda_stand_in.so"))
        .find(|path| path.exists())
        .expect("libcuda_stand_in.so is missing: run `cargo build --workspace --all-targets`")
}
