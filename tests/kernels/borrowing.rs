//! Kernels on the caller's memory, streams and contexts.

use std::sync::Arc;

use ninetooth::cudarc::driver::sys::{CUcontext, CUgraphInstantiate_flags, CUstreamCaptureMode};
use ninetooth::cudarc::driver::{CudaContext, CudaStream};
use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result, Tune};

use crate::support::*;

fn cpu() -> Result<Device> {
    Device::builder().device("cpu").tune(Tune::Off).cache_dir(env!("CARGO_TARGET_TMPDIR")).build()
}

#[test]
fn the_cpu_writes_into_part_of_a_borrowed_slice() -> Result<()> {
    let (x, mut out) = ([1, 2, 3, 4], [9; 7]);
    cpu()?.new_stream()?.scope(|scope| {
        let out = scope.borrow(&mut out[..], [2, 3])?;
        ops::neg(&scope.borrow(&x[..], [2, 2])?, &mut out.slice(1, 1..)?)
    })?;
    assert_eq!(out, [9, -1, -2, 9, -3, -4, 9]);
    Ok(())
}

#[test]
fn a_loan_is_no_more_than_what_was_lent() -> Result<()> {
    let (device, x, mut out) = (cpu()?, [1, 2], [0, 0]);
    let (view, graph) = device.new_stream()?.scope(|scope| {
        assert_refused(scope.borrow(&x[..], [3]), ErrorKind::Shape, &["needs 3", "has 2"]);
        let (mut x, mut out) = (scope.borrow(&x[..], [2])?, scope.borrow(&mut out[..], [2])?);
        assert_refused(ops::neg(&out, &mut x), ErrorKind::Argument, &["&mut"]);
        Ok((x.slice(0, 1..)?, device.record(|| ops::neg(&x, &mut out))?))
    })?;
    for outcome in [view.to_vec().map(drop), alloc::neg(&view).map(drop), graph.replay()] {
        assert_refused(outcome, ErrorKind::Argument, &["after the end of its scope"]);
    }
    assert_eq!((x, out), ([1, 2], [0, 0]));
    let elsewhere = Device::offline("sm_80")?.new_stream()?;
    assert_refused(
        elsewhere.scope(|scope| scope.borrow(&x[..], [2])),
        ErrorKind::Argument,
        &["host's memory"],
    );
    Ok(())
}

#[test]
fn a_scope_that_panics_still_takes_its_memory_back() -> Result<()> {
    let (stream, escaped) = (cpu()?.new_stream()?, std::sync::OnceLock::new());
    let lend = std::panic::AssertUnwindSafe(|| {
        stream.scope(|scope| -> Result<()> {
            escaped.set(scope.borrow(&[1, 2][..], [2])?).unwrap();
            std::panic::resume_unwind(Box::new(()))
        })
    });
    assert!(std::panic::catch_unwind(lend).is_err());
    assert_refused(escaped.get().unwrap().to_vec(), ErrorKind::Argument, &["scope"]);
    Ok(())
}

#[test]
fn tensors_over_one_address_are_known_to_overlap() {
    on_each_device(|device| {
        let owner = counting::<i32>(device, &[8])?;
        // SAFETY: `owner` outlives these, and all the work is on one stream.
        let at = |offset: u64| unsafe {
            Tensor::<i32>::from_address(device, owner.address() + offset, [4])
        };
        assert_refused(ops::neg(&at(0)?, &mut at(12)?), ErrorKind::Argument, &["overlaps"]);
        assert_refused(at(2), ErrorKind::Argument, &["no address of i32s"]);
        ops::neg(&at(0)?, &mut at(16)?)?;
        assert_eq!(owner.to_vec()?, [0, 1, 2, 3, 0, -1, -2, -3]);
        Ok(())
    });
}

fn negate_on(device: &Device, stream: &Arc<CudaStream>) -> Result<Vec<i32>> {
    let (x, mut out) =
        (stream.clone_htod(&[1, 2, 3, 4]).unwrap(), stream.clone_htod(&[9; 7]).unwrap());
    let mut inner = out.slice_mut(1..);
    device.adopt_stream(stream)?.scope(|scope| {
        let out = scope.borrow(&mut inner, [2, 3])?;
        ops::neg(&scope.borrow(&x, [2, 2])?, &mut out.slice(1, ..2)?)
    })?;
    // Only cudarc's events order this other stream.
    Ok(stream.context().new_stream().unwrap().clone_dtoh(&out).unwrap())
}

/// cudarc makes one only when it is built for certain versions of CUDA.
fn another_context(primary: &CudaContext) -> Arc<CudaContext> {
    let (mut context, device) = (std::ptr::null_mut(), primary.cu_device());
    // SAFETY: the symbol has this signature in `cuda.h`, and the result is the context's one owner.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        let create = driver.get::<extern "C" fn(&mut CUcontext, u32, i32) -> i32>("cuCtxCreate_v2");
        assert_eq!(create.unwrap()(&mut context, 0, device), 0);
        CudaContext::from_raw_context(0, device, context).unwrap()
    }
}

#[test]
fn kernels_run_on_cudarcs_contexts_streams_and_slices() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let _alone = alone_in_context();
    let (primary, expected) = (CudaContext::new(0).unwrap(), [9, -1, -2, 9, -3, -4, 9]);
    for stream in
        [primary.new_stream().unwrap(), primary.default_stream(), primary.per_thread_stream()]
    {
        assert_eq!(negate_on(&hardware(), &stream)?, expected);
    }
    let other = another_context(&primary);
    let device =
        builder().context(&other).tune(Tune::Off).cache_dir(env!("CARGO_TARGET_TMPDIR")).build()?;
    let stream = other.new_stream().unwrap();
    assert_eq!(negate_on(&device, &stream)?, expected);
    assert_refused(
        hardware().adopt_stream(&stream),
        ErrorKind::Argument,
        &["another CUDA context"],
    );
    assert_refused(cpu()?.adopt_stream(&stream), ErrorKind::Argument, &["no GPU"]);
    Ok(())
}

#[test]
fn the_callers_capture_gets_the_models_config_and_keeps_its_tensors() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let (_alone, folder) = (alone_in_context(), tempfile::tempdir().unwrap());
    let device = builder().cache_dir(folder.path()).tune(Tune::On).build()?;
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let (x, mut total) = (counting::<f32>(&device, &[100])?, Tensor::<f32>::zeros(&device, [])?);
    let adopted = device.adopt_stream(&stream)?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    adopted.scope(|_| ops::sum(&alloc::add(&x, &x)?, None, &mut total))?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    assert_eq!((device.counters().tuned, device.cache().configs()?.len()), (0, 0));
    drop(x);
    let _reuse = filled::<f32>(&device, &[100], 7.0)?;
    graph.launch().and_then(|()| stream.synchronize()).unwrap();
    drop(graph);
    assert_same(&alloc::neg(&total)?, [-9900.0]);
    Ok(())
}

#[test]
fn other_work_on_the_capturing_thread_does_not_spoil_the_capture() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let (_alone, folder) = (alone_in_context(), tempfile::tempdir().unwrap());
    let open = || builder().cache_dir(folder.path()).tune(Tune::On).max_configs(2).build();
    let (device, stream) = (open()?, CudaContext::new(0).unwrap().new_stream().unwrap());
    let (x, mut out) = (counting::<i32>(&device, &[4])?, Tensor::zeros(&device, [4])?);
    let adopted = device.adopt_stream(&stream)?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    adopted.scope(|_| ops::add(&x, &x, &mut out))?;
    // Outside the scope this tunes, allocates, waits and frees, and the second time it unloads too.
    for device in [device.clone(), open()?] {
        let (y, mut negated) = (counting::<i32>(&device, &[4])?, Tensor::zeros(&device, [4])?);
        device.new_stream()?.scope(|_| device.record(|| ops::neg(&y, &mut negated))?.time())?;
        assert_eq!(negated.to_vec()?, [0, -1, -2, -3]);
    }
    // A GEMM for sm_80 is loaded as PTX, and the second time from the cache.
    for from_cache in [0, 1] {
        let device = builder().cache_dir(folder.path()).tune(Tune::Off).arch("sm_80").build()?;
        let ones = filled::<f16>(&device, &[32, 32], 1.0)?;
        assert_same(&alloc::mm(&ones, &ones)?, [32.0; 32 * 32]);
        assert_eq!(device.counters().from_cache, from_cache);
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    graph.launch().and_then(|()| stream.synchronize()).unwrap();
    assert_eq!(out.to_vec()?, [0, 2, 4, 6]);
    Ok(())
}

#[test]
fn only_our_own_streams_release_dependents_early_unless_told_otherwise() -> Result<()> {
    if skipped_without(on_gpu() && !on_real_gpu(), "the mock of the driver") {
        return Ok(());
    }
    // SAFETY: the library is the mock, whose symbol has this signature.
    let mock = unsafe { libloading::Library::new("libcuda.so.1") }.unwrap();
    // SAFETY: as above.
    let take = unsafe { mock.get::<extern "C" fn() -> usize>("mock_take_early_releases") }.unwrap();
    let _alone = alone_in_context();
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let usual = || builder().tune(Tune::Off).cache_dir(env!("CARGO_TARGET_TMPDIR"));
    for (builder, expected) in [
        (usual(), [1, 1, 1, 0]),
        (usual().early_release(true), [1; 4]),
        (usual().early_release(false), [0; 4]),
    ] {
        let device = builder.build()?;
        let (x, mut out) = (counting::<i32>(&device, &[4])?, Tensor::zeros(&device, [4])?);
        let mut negate = || ops::neg(&x, &mut out);
        let releases = [
            negate().map(|()| take())?,
            device.new_stream()?.scope(|_| negate()).map(|()| take())?,
            device.record(&mut negate).map(|_| take())?,
            device.adopt_stream(&stream)?.scope(|_| negate()).map(|()| take())?,
        ];
        assert_eq!(releases, expected);
        assert_eq!(device.counters().compiled + device.counters().from_cache, 1);
        assert_eq!(out.to_vec()?, [0, -1, -2, -3]);
    }
    Ok(())
}

/// The launches of a graph share their scratch, so what one reads before writing has another's bytes.
#[test]
fn unwritten_scratch_gives_a_borrowed_slice_only_valid_bools() -> Result<()> {
    #[kernel]
    fn soil(out: &mut Tensor<u8>) {
        let between = scratch::<u8>(out.shape()).tile(..);
        apply(between, |between| between.store(2));
        apply((between, out.tile(..)), |between, out| out.store(between.load()));
    }
    #[kernel]
    fn arbitrary(#[shape(n)] same: &mut Tensor<bool>, #[shape(n)] opposite: &mut Tensor<bool>) {
        apply(
            (scratch::<bool>(n).tile(..), same.tile(..), opposite.tile(..)),
            |unwritten, same, opposite| {
                same.store(unwritten.load());
                opposite.store(!unwritten.load());
            },
        );
    }
    let (device, mut flags) = (cpu()?, [false; 12]);
    device.new_stream()?.scope(|scope| {
        let (mut same, rest) = scope.borrow(&mut flags[..], [12])?.split_at(0, 4)?;
        let (mut opposite, mut bytes) =
            (rest.as_strided([4], [2], 0)?, Tensor::zeros(&device, [4])?);
        device.record(|| soil(&mut bytes).and(arbitrary(&mut same, &mut opposite)))?.replay()
    })?;
    // SAFETY: these are the array's bytes.
    let bytes = unsafe { flags.as_ptr().cast::<[u8; 12]>().read_volatile() };
    assert_eq!(bytes, [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
    Ok(())
}

/// A GPU's `Tensor::empty` may hold any bytes, and cudarc hands those of a borrowed slice to the host as they are.
#[test]
fn copies_of_arbitrary_bytes_are_valid_bools() {
    on_each_target(|device| {
        let soiled = tensor::<u8>(device, &[32, 32], (0..).map(|at| f64::from(at % 3 * 127)))?;
        let copied = Tensor::<u8>::zeros(device, [32, 32])?;
        let [x, mut out] = [&soiled, &copied].map(|bytes| {
            // SAFETY: both outlive these, and all the work is on one stream. Only kernels read the first.
            unsafe { Tensor::<bool>::from_address(device, bytes.address(), [32, 32]) }.unwrap()
        });
        for (x, bytes) in [(x.transpose(0, 1)?, soiled.transpose(0, 1)?), (x, soiled.slice(0, ..)?)]
        {
            ops::copy::<bool, bool>(&x, &mut out)?;
            assert_same(&copied, values(&bytes)?.into_iter().map(|byte| byte.min(1.0)));
        }
        Ok(())
    });
}

#[test]
fn a_parameter_of_the_users_own_cannot_misdeclare_its_tensor() -> Result<()> {
    use ninetooth::__private::Argument;
    use ninetooth::traits::Parameter;

    /// Takes a tensor of `T`, with or without `&mut`, and declares an output of bytes.
    struct Bytes<T, const WRITABLE: bool>(ViewMut<u8>, std::marker::PhantomData<T>);

    impl<T: Element, const WRITABLE: bool> Parameter for Bytes<T, WRITABLE> {
        type Argument<'a> = &'a Tensor<T>;

        fn pass(tensor: Self::Argument<'_>) -> Argument<'_> {
            Argument::tensor(Some(tensor), WRITABLE)
        }

        fn declare(index: usize, name: &str) -> Self {
            Bytes(Parameter::declare(index, name), std::marker::PhantomData)
        }
    }

    fn fill<T: Element, const WRITABLE: bool>() -> Result<()> {
        let body = |out: Bytes<T, WRITABLE>| apply(out.0.tile(..), |out| out.store(2));
        ninetooth::Kernel::new("fill", body).call((&Tensor::zeros(&cpu()?, [4])?,)).launch()
    }
    assert_refused(fill::<bool, true>(), ErrorKind::Argument, &["arg0", "u8", "bool"]);
    assert_refused(fill::<u8, false>(), ErrorKind::Argument, &["arg0", "&mut"]);
    fill::<u8, true>()
}
