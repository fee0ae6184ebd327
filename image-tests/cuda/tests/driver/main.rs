//! The stand-in, through its C functions.

mod caller;
mod calls;
mod faults;
mod instructions;
mod ordering;
mod shipped;
