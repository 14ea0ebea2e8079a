//! Checks each ready function and its gradient against candle's operators, and times both.
//!
//! A ratio is candle's time over ours. The forward pass is compared with candle's fused form where it has one.

mod cases;

use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor, Var, bail};
use cases::{Function, Sizes, cases, error, with_gradients};

/// The median time of a call, in µs.
fn time(device: &Device, call: impl Fn() -> Result<()>) -> Result<f64> {
    let repeats = if device.is_cpu() { 1 } else { 10 };
    let batch = || {
        let start = Instant::now();
        (0..repeats).try_for_each(|_| call())?;
        device.synchronize().map(|()| start.elapsed() / repeats)
    };
    batch()?;
    let mut times = (0..7).map(|_| batch()).collect::<Result<Vec<Duration>>>()?;
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}

fn tensors(variables: &[Var]) -> Vec<Tensor> {
    variables.iter().map(|variable| variable.as_tensor().clone()).collect()
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let (dtype, tolerance, sizes) = match device.is_cpu() {
        true => (DType::F32, 1e-3, Sizes { batch: 2, heads: 8, seq: 256, dim: 64, width: 1024 }),
        false => {
            (DType::BF16, 3e-2, Sizes { batch: 4, heads: 32, seq: 1024, dim: 128, width: 4096 })
        }
    };
    println!(
        "{dtype:?} on {device:?}\n{:24} {:>8} {:>12} {:>6} {:>14} {:>6}",
        "", "error", "forward, µs", "ratio", "+ backward, µs", "ratio"
    );
    let mut wrong = Vec::new();
    for case in cases(sizes) {
        let variables = case.inputs(dtype, &device)?;
        let inputs = tensors(&variables);
        let got = with_gradients((case.ours)(&inputs)?, &variables)?;
        let detached: Vec<_> = inputs.iter().map(Tensor::detach).collect();
        let forward = |function: &Function| time(&device, || function(&detached).map(drop));
        let both = |function: &Function| time(&device, || function(&inputs)?.backward().map(drop));
        let ours = [forward(&case.ours)?, both(&case.ours)?];
        let theirs = [forward(case.fused.as_ref().unwrap_or(&case.unfused))?, both(&case.unfused)?];

        let wide = inputs
            .iter()
            .map(|x| Var::from_tensor(&x.detach().to_dtype(DType::F32)?))
            .collect::<Result<Vec<_>>>()?;
        let expected = with_gradients((case.unfused)(&tensors(&wide))?, &wide)?;
        let errors = got
            .iter()
            .zip(&expected)
            .map(|(got, expected)| error(got, expected))
            .collect::<Result<Vec<_>>>()?;
        let worst = errors.into_iter().max_by(f64::total_cmp).unwrap_or(0.0);
        wrong.extend((worst.is_nan() || worst > tolerance).then_some(case.name));
        let [forward, both] = [0, 1].map(|pass| theirs[pass] / ours[pass]);
        println!(
            "{:24} {worst:8.1e} {:12.1} {forward:6.2} {:14.1} {both:6.2}",
            case.name, ours[0], ours[1]
        );
    }
    if !wrong.is_empty() {
        bail!("these differ from candle's by more than {tolerance}: {wrong:?}");
    }
    Ok(())
}
