//! The kernels. The tests run them too, at small sizes.

mod backward;
mod experts;
mod fp8;
pub mod harness;
mod mxfp4;
mod numerical;
mod operators;
mod prefill;
mod products;

pub fn run(bench: &harness::Bench) -> ninetooth::Result<()> {
    experts::run(bench)?;
    prefill::run(bench)?;
    fp8::run(bench)?;
    mxfp4::run(bench)?;
    backward::run(bench)?;
    products::run(bench)?;
    numerical::run(bench)?;
    operators::run(bench)
}
