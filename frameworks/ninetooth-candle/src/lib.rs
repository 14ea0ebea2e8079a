#![doc = include_str!("../README.md")]

mod allocator;
mod attention;
mod autograd;
mod call;
mod fused;
mod launch;
mod loans;
pub mod loss;
pub mod models;
pub mod ops;
pub mod rotary_emb;
mod streams;

pub use call::{Outputs, call, call_mut, differentiable, fill, synchronize};
pub use fused::{Argument, Fused};
pub use ninetooth;
pub use ninetooth_frameworks::with_type;
