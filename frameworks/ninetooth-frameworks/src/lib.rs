//! What the packages for candle and for Python share. It is internal to them.

pub mod formulas;
mod rotary;
mod types;

pub use ninetooth;
pub use rotary::rotate;
pub use types::WrongType;
