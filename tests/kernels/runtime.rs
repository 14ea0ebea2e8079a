//! Launches: their order, their cost to the host, threads and graphs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as the caller promises.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_launch_on_a_gpu_allocates_nothing() -> Result<()> {
    let device = if on_gpu() { hardware() } else { Device::offline("sm_90a")? };
    let (x, weight) = (Tensor::<bf16>::zeros(&device, [8, 512])?, Tensor::zeros(&device, [512])?);
    let (mut half, mut out) =
        (Tensor::empty(&device, [8, 256])?, Tensor::empty(&device, [8, 512])?);
    let mut launch = |eps| {
        ops::silu_and_mul(&x, &mut half)
            .and(ops::add(&x, &x, &mut out))
            .and(ops::rms_norm(&x, &weight, eps, &mut out))
    };
    launch(1e-5)?;
    let before = ALLOCATIONS.get();
    launch(1e-6)?;
    assert_eq!(ALLOCATIONS.get(), before);
    Ok(())
}

/// Dependent launches overlap, so this is what would catch a read from before the wait.
#[test]
fn each_launch_of_a_chain_sees_the_last_ones_output() -> Result<()> {
    #[kernel]
    fn reverse_and_add(#[shape(n)] x: &Tensor<i32>, #[shape(n)] out: &mut Tensor<i32>) {
        apply((arrange::elements(x.slice_by(0, .., -1)), arrange::elements(out)), |x, out| {
            out.store(x.load() + 1)
        });
    }
    let device = hardware();
    for length in [100, if on_gpu() && !on_real_gpu() { 1000 } else { 300_000 }] {
        let (mut a, mut b) = (counting(&device, &[length])?, Tensor::empty(&device, [length])?);
        let mut chain = || {
            (0..50).try_for_each(|_| reverse_and_add(&a, &mut b).and(reverse_and_add(&b, &mut a)))
        };
        chain()?;
        device.record(chain)?.replay()?;
        assert_same(&a, (0..length).map(|at| at as f64 + 200.0));
    }
    Ok(())
}

/// A scratch for each launch would be more than a GPU, or the mock of one, holds.
#[test]
fn the_launches_of_a_graph_share_their_scratch() -> Result<()> {
    #[kernel]
    fn increment(#[shape(1)] x: &mut Tensor<i32>, room: usize) {
        let passed = scratch::<i32>(room).slice(0, ..1).tile(1);
        apply((x.tile(1), passed), |x, passed| passed.store(x.load() + 1));
        apply((x.tile(1), passed), |x, passed| x.store(passed.load()));
    }
    let (device, room) = (hardware(), if on_real_gpu() { 1 << 28 } else { 1 << 17 });
    let mut x = Tensor::zeros(&device, [1])?;
    let mut rooms = [room / 2, room].into_iter().cycle().take(300);
    device.record(|| rooms.try_for_each(|room| increment(&mut x, room)))?.replay()?;
    assert_same(&x, [300.0]);
    Ok(())
}

#[test]
fn a_graph_runs_only_when_replayed_and_keeps_its_memory() {
    on_each_device(|device| {
        let (mut x, mut total) =
            (counting::<f32>(device, &[100])?, Tensor::<f32>::zeros(device, [])?);
        let graph = device.record(|| {
            assert_refused(x.to_vec(), ErrorKind::Argument, &["recording"]);
            ops::sum(&alloc::add(&x, &x)?, None, &mut total)
        })?;
        assert_same(&total, [0.0]);
        graph.replay()?;
        assert_same(&total, [9900.0]);
        assert_refused(x.copy_from_slice(&[1.0; 99]), ErrorKind::Shape, &["100", "99"]);
        assert_refused(
            x.as_strided([2], [2], 0)?.copy_from_slice(&[1.0; 2]),
            ErrorKind::Shape,
            &["row-major"],
        );
        x.copy_from_slice(&[1.0; 100])?;
        drop(x);
        let _reuse = filled::<f32>(device, &[100], 7.0)?;
        graph.replay()?;
        drop(graph);
        assert_same(&alloc::neg(&total)?, [-200.0]);
        Ok(())
    });
}

#[test]
fn graphs_and_tuning_survive_another_thread_synchronising_the_context() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let (folder, context) =
        (tempfile::tempdir().unwrap(), cudarc::driver::CudaContext::new(0).unwrap());
    let x = counting::<i32>(&builder().cache_dir(folder.path()).max_configs(4).build()?, &[50])?;
    let _alone = alone_in_context();
    std::thread::scope(|scope| {
        let work = scope
            .spawn(|| (1..50).try_for_each(|length| alloc::neg(&x.slice(0, ..length)?).map(drop)));
        while !work.is_finished() {
            context.synchronize().unwrap();
            // Without a pause it starves the other thread of the driver's lock.
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
        work.join().unwrap()
    })?;
    assert!(x.device().counters().tuned >= 6);
    Ok(())
}

#[test]
fn calls_and_drops_work_from_a_fresh_thread() {
    let folder = tempfile::tempdir().unwrap();
    let x =
        counting::<i32>(&builder().cache_dir(folder.path()).max_configs(2).build().unwrap(), &[50])
            .unwrap();
    let negated = std::thread::spawn(move || alloc::neg(&x).unwrap()).join().unwrap();
    std::thread::spawn(move || assert_same(&negated, (0..50).map(|at| f64::from(-at))))
        .join()
        .unwrap();
}

#[test]
fn the_cpu_gives_the_same_on_any_number_of_threads() -> Result<()> {
    let run = |threads| {
        let device = Device::builder()
            .device("cpu")
            .tune(ninetooth::Tune::Off)
            .cache_dir(env!("CARGO_TARGET_TMPDIR"));
        alloc::gelu_new(&Tensor::<f32>::randn(&device.threads(threads).build()?, [1 << 18], 1)?)?
            .to_vec()
    };
    assert_eq!(run(1)?, run(5)?);
    Ok(())
}
