//! What a server does: it plans its sizes once, and then serves from many threads, each on a stream of its
//! own and in buffers that it owns. On a GPU those are cudarc's, and on the CPU they are `Vec`s.

use std::error::Error;
use std::thread;
use std::time::Instant;

use ninetooth::cudarc::driver::CudaContext;
use ninetooth::ops;
use ninetooth::prelude::*;
use ninetooth::{Miss, Scope, traits::Memory};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MOST_TOKENS: usize = 512;
const D: usize = 256;

/// Writes the first `tokens` rows of `out`, and leaves the rest.
fn activate(tokens: usize, x: &Tensor<f32>, out: &Tensor<f32>) -> ninetooth::Result<()> {
    ops::silu_and_mul(&x.slice(0, ..tokens)?, &mut out.slice(0, ..tokens)?)
}

fn activate_in<'a>(
    scope: &Scope<'a>,
    tokens: usize,
    x: impl Memory<'a, f32>,
    out: impl Memory<'a, f32>,
) -> ninetooth::Result<()> {
    activate(tokens, &scope.borrow(x, [MOST_TOKENS, 2 * D])?, &scope.borrow(out, [MOST_TOKENS, D])?)
}

fn serve(device: &Device, tokens: usize, x: &[f32]) -> Result<Vec<f32>> {
    if device.is_cpu() {
        let mut out = vec![0.0; MOST_TOKENS * D];
        device.new_stream()?.scope(|scope| activate_in(scope, tokens, x, &mut out[..]))?;
        return Ok(out);
    }
    let stream = CudaContext::new(0)?.new_stream()?;
    let (x, mut out) = (stream.clone_htod(x)?, stream.alloc_zeros(MOST_TOKENS * D)?);
    device.adopt_stream(&stream)?.scope(|scope| activate_in(scope, tokens, &x, &mut out))?;
    Ok(stream.clone_dtoh(&out)?)
}

fn main() -> Result<()> {
    let (device, start) = (Device::best()?, Instant::now());
    let (sample, out) = (
        Tensor::randn(&device, [MOST_TOKENS, 2 * D], 0)?,
        Tensor::empty(&device, [MOST_TOKENS, D])?,
    );
    device
        .plan(1..=MOST_TOKENS)
        .on_miss(Miss::Fail)
        .prepare(|tokens| activate(tokens, &sample, &out))?;
    println!("{device}: planned in {:.1?} ({})", start.elapsed(), device.counters());

    let (x, device) = (&sample.to_vec()?, &device);
    thread::scope(|threads| {
        let requests = [1, 17, 300, 512]
            .map(|tokens| (tokens, threads.spawn(move || serve(device, tokens, x))));
        for (tokens, request) in requests {
            let out = request.join().map_err(|_| "a request panicked")??;
            for (at, got) in out.iter().enumerate() {
                let (gate, up) = (x[at / D * D + at], x[at / D * D + at + D]);
                let expected =
                    if at < tokens * D { gate / (1.0 + (-gate).exp()) * up } else { 0.0 };
                assert!((got - expected).abs() < 1e-4, "element {at} is {got}, not {expected}");
            }
            println!("{tokens:3} tokens: right");
        }
        println!("{}", device.counters());
        Ok(())
    })
}
