//! The kernel language and its compiler. Internal to `ninetooth`, which is the crate to depend on.
//!
//! Everything here is a pure function: no driver, file, clock or environment variable is touched,
//! and no operator is known by name. `docs/architecture.md` has the map.

pub mod element;
pub mod symbolic;

pub mod arrange;
pub mod ir;
pub mod language;
pub mod log;
pub mod trace;

pub mod config;
pub mod parallel;
pub mod passes;
pub mod specialise;

pub mod compile;
pub mod gpu;
pub mod layout;
pub mod tune;

pub mod explain;
pub mod export;
pub mod mistakes;

mod error;
mod hash;
pub mod limits;
pub mod target;

pub use compile::Compiled;
pub use error::{Error, ErrorKind, Result, Site, commas};
pub use hash::Hash;
pub use target::{Arch, Target};

/// Changes whenever the compiler's source does.
pub const COMPILER: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("NINETOOTH_SOURCE_HASH"));

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::default() }
}
