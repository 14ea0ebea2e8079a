//! Users' kernels and fusions on candle's tensors.

use candle_core::{DType, Result, Storage, Tensor as CandleTensor, Var};
use ninetooth::fusion::Fusion;
use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth_candle::{Argument, Fused, call, call_mut, differentiable, fill, synchronize};

use crate::cases::with_gradients;
use crate::{assert_near, assert_refused, device, normal};

#[kernel]
fn checked_root(#[shape(n)] x: &Tensor<f32>, #[shape(n)] out: &mut Tensor<f32>) {
    apply((x.tile(64), out.tile(64)), |x, out| {
        kernel_assert!(x.load() >= 0.0, "it is negative");
        out.store(x.load().sqrt());
    });
}

#[test]
fn a_kernel_reads_and_writes_candles_own_memory() -> Result<()> {
    let x = CandleTensor::new(&[[1f32, 4.0], [9.0, 16.0]], &device())?;
    let column = x.narrow(1, 1, 1)?.squeeze(1)?;
    let mut addresses = [0; 2];
    let y = fill([&column], 2, |[x], y| {
        addresses = [x.get::<f32>()?.address(), y.get::<f32>()?.address()];
        checked_root(x.get()?, y.get_mut()?)
    })?;
    assert_eq!(y.to_vec1::<f32>()?, [2.0, 4.0]);
    let address = |tensor: &CandleTensor| match &*tensor.storage_and_layout().0 {
        Storage::Cpu(cpu) => cpu.as_slice::<f32>().unwrap().as_ptr() as u64,
        #[cfg(feature = "cuda")]
        Storage::Cuda(cuda) => {
            use ninetooth::cudarc::driver::DevicePtr;
            cuda.as_cuda_slice::<f32>().unwrap().device_ptr(&cuda.device.cuda_stream()).0
        }
        _ => unreachable!(),
    };
    assert_eq!(addresses, [address(&x) + 4, address(&y)]);
    Ok(())
}

#[test]
fn a_failed_assertion_is_an_error() -> Result<()> {
    let x = CandleTensor::new(&[1f32, -1.0], &device())?;
    let launched = fill([&x], 2, |[x], y| checked_root(x.get()?, y.get_mut()?));
    assert_refused(launched.and_then(|_| synchronize(x.device())), "it is negative");
    synchronize(x.device())
}

#[test]
fn outputs_that_are_views_or_are_kept_elsewhere_are_copied() -> Result<()> {
    let x = CandleTensor::new(&[[1u32, 2], [3, 4]], &device())?;
    let mut escaped = Vec::new();
    let [same, transposed, kept] = call([&x], |[x]| {
        let sum = alloc::add::<u32>(x.get()?, x.get()?)?;
        escaped = vec![x.clone(), sum.slice(0, ..)?.into()];
        Ok([x.clone(), alloc::copy(&sum)?.transpose(0, 1)?.into(), sum.into()])
    })?;
    assert_eq!(same.to_vec2::<u32>()?, [[1, 2], [3, 4]]);
    assert_eq!(transposed.to_vec2::<u32>()?, [[2, 6], [4, 8]]);
    assert_eq!(kept.to_vec2::<u32>()?, [[2, 4], [6, 8]]);
    drop((x, kept));
    assert!(escaped[0].get::<u32>().unwrap().to_vec().unwrap_err().to_string().contains("scope"));
    assert_eq!(escaped[1].get::<u32>().unwrap().to_vec().unwrap(), [2, 4, 6, 8]);
    Ok(())
}

#[test]
fn truths_become_bytes_and_types_that_candle_lacks_are_refused() -> Result<()> {
    let x = CandleTensor::new(&[1f32, f32::NAN], &device())?;
    let [is_nan] = call([&x], |[x]| alloc::is_nan::<f32>(x.get()?))?;
    assert_eq!(is_nan.to_vec1::<u8>()?, [0, 1]);
    assert_refused(call([&x], |[x]| x.cast(ninetooth::DType::U16)), "no tensors of u16");
    assert_refused(call([], |[]| Ok(())), "needs a tensor");
    Ok(())
}

#[test]
fn inputs_and_targets_may_be_parts_of_one_storage() -> Result<()> {
    let whole = CandleTensor::new(&[[1f32, 2.0], [0.0, 0.0], [0.0, 0.0]], &device())?;
    let other = whole.get(0)?.zeros_like()?;
    let [first, second, third] = [whole.get(0)?, whole.get(1)?, whole.get(2)?];
    let [] = call_mut([&first], [&second, &third, &other], |[x], [negated, doubled, copy]| {
        ops::neg::<f32>(x.get()?, negated.get_mut()?)?;
        ops::copy::<f32, f32>(negated.get()?, copy.get_mut()?)?;
        ops::add::<f32>(x.get()?, x.get()?, doubled.get_mut()?)
    })?;
    assert_eq!(whole.to_vec2::<f32>()?, [[1.0, 2.0], [-1.0, -2.0], [2.0, 4.0]]);
    assert_eq!(other.to_vec1::<f32>()?, [-1.0, -2.0]);
    assert_refused(
        call_mut([&first], [&first], |[x], [y]| ops::neg::<f32>(x.get()?, y.get_mut()?)),
        "overlaps",
    );
    assert_refused(
        call([&first, &other], |[x, y]| ops::neg::<f32>(x.get()?, y.clone().get_mut()?)),
        "read-only",
    );
    Ok(())
}

#[test]
fn a_gradient_is_never_dropped_silently() -> Result<()> {
    let x = Var::new(&[1f32, 2.0], &device())?;
    let [y] = call([&x], |[x]| alloc::neg::<f32>(x.get()?))?;
    assert_refused(y.backward(), "has no gradient");
    let [y] = differentiable(
        [&x],
        |[x]| alloc::neg::<f32>(x.get()?),
        |_, _, [dy]| alloc::sum::<f32>(dy.get()?, None),
    )?;
    assert_refused(y.backward(), "the gradient of input 0");
    Ok(())
}

#[test]
fn a_fusion_passes_gradients_between_any_numbers_of_tensors() -> Result<()> {
    let fused = Fused::new(Fusion::new("many", |[a, ids, b, scale, c, d, e, f, g]| {
        [
            (a * b + c) * scale,
            a.gt(0).to(ninetooth::DType::U32),
            (d * e - f * g).sum(1),
            a.take(0, ids),
            g.exp(),
        ]
    }));
    let device = device();
    let variables = (0..7)
        .map(|seed| Var::from_tensor(&normal(&[3, 5], seed, &device)?))
        .collect::<Result<Vec<_>>>()?;
    // Inputs that are results of other operations must get their gradients in time.
    let x = variables.iter().map(|x| x.sin()).collect::<Result<Vec<_>>>()?;
    let ids = CandleTensor::new(&[2u32, 0, 2], &device)?;
    let mut arguments: Vec<_> = x.iter().map(Argument::from).collect();
    arguments.insert(1, (&ids).into());
    arguments.insert(3, 0.5.into());
    let [first, is_positive, second, third, _unused] = fused.call(arguments.clone())?;
    assert!(!is_positive.track_op());
    assert_near(&is_positive, &x[0].gt(0.0)?.to_dtype(DType::U32)?, 0.0);

    let ours = (first.broadcast_mul(&second)? + third)?;
    let second = ((&x[3] * &x[4])? - (&x[5] * &x[6])?)?.sum_keepdim(1)?;
    let theirs = ((((&x[0] * &x[1])? + &x[2])? * 0.5)?.broadcast_mul(&second)?
        + x[0].index_select(&ids, 0)?)?;
    let expected = with_gradients(theirs, &variables)?;
    // Other threads have other streams.
    device.synchronize()?;
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| {
                for (got, expected) in
                    with_gradients(ours.clone(), &variables).unwrap().iter().zip(&expected)
                {
                    assert_near(got, expected, 1e-5);
                }
            });
        }
    });
    assert_refused(fused.call::<1>(arguments), "5 output(s)");
    Ok(())
}
