//! The stand-in, through its C functions.

#![allow(unsafe_code, reason = "it calls the stand-in's C functions")]

mod caller;
mod calls;
mod faults;
mod instructions;
mod ordering;
mod shipped;
