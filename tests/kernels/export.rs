//! Exported launchers, compiled by `cc` and loaded. On a GPU they call the driver. Elsewhere they call
//! `data/driver.c`, and the simulator makes the launches that it wrote down.

use std::ffi::{CStr, c_char, c_void};
use std::process::Command;

use libloading::Library;
use ninetooth::cudarc::driver::CudaContext;
use ninetooth::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ninetooth::ops::{self, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Export, Exported, Kernel, Miss, Result, Tune};
use ninetooth_runtime::{simulate_entry, simulated_device};
use tempfile::TempDir;

use crate::support::*;

const BAD_SHAPES: i32 = -1;
const NO_VARIANT: i32 = -2;
const NO_TARGET: i32 = -3;

#[repr(C)]
#[derive(Clone, Copy)]
struct CTensor(u64, i32, *const usize, *const usize);

fn c<T: Element>(tensor: &Tensor<T>) -> CTensor {
    CTensor(
        tensor.address(),
        tensor.shape().len() as i32,
        tensor.shape().as_ptr(),
        tensor.strides().as_ptr(),
    )
}

type Stream = *mut c_void;
const DEFAULT: Stream = std::ptr::null_mut();
type Unary = extern "C" fn(Stream, CTensor, CTensor) -> i32;
type Binary = extern "C" fn(Stream, CTensor, CTensor, CTensor) -> i32;

fn skipped_without_cc() -> bool {
    skipped_without(
        cfg!(target_os = "linux") && Command::new("cc").arg("--version").output().is_ok(),
        "cc on Linux",
    )
}

fn cc(folder: &TempDir, line: &str) {
    let output = Command::new("cc").args(line.split(' ')).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn export<S: Copy>(
    name: &str,
    samples: &[S],
    launch: impl Fn(&Device, S) -> Result<()>,
) -> Result<Exported> {
    let empty = Export::new(name, &["sm_80", "sm_90a"])?.configs(Vec::new());
    samples
        .iter()
        .try_fold(empty, |export, &sample| export.sample(|device| launch(device, sample)))?
        .finish()
}

struct Loaded {
    device: Device,
    library: Library,
    symbol: String,
    scratch: Tensor<u8>,
    _folder: TempDir,
}

impl Loaded {
    fn new<S: Copy>(
        name: &str,
        samples: &[S],
        launch: impl Fn(&Device, S) -> Result<()>,
    ) -> Result<Loaded> {
        let loaded = Loaded::compile(name, &export(name, samples, &launch)?, "-O1")?;
        if !on_gpu() {
            // The simulator runs what it has compiled itself, which must be the same code.
            let plan = loaded.device.plan(samples).on_miss(Miss::General);
            plan.prepare(|&sample| launch(&loaded.device, sample))?;
        }
        Ok(loaded)
    }

    /// `-Wpedantic` also refuses a string of over 4,095 bytes.
    fn compile(name: &str, exported: &Exported, flags: &str) -> Result<Loaded> {
        let folder = tempfile::tempdir().unwrap();
        exported.write(&folder)?;
        std::fs::write(folder.path().join("driver.c"), include_str!("../data/driver.c")).unwrap();
        let driver = if on_gpu() { "-l:libcuda.so.1" } else { "-w -Wl,-Bsymbolic driver.c" };
        let strict = format!("-std=c11 {flags} -Wall -Wextra -Wpedantic -Werror -fPIC -c {name}.c");
        cc(&folder, &strict);
        cc(&folder, &format!("-shared -fPIC -o launcher.so {name}.o {driver}"));
        let device = if on_gpu() { hardware() } else { simulated_device("sm_90a")? };
        // SAFETY: it has just been built, and runs nothing as it loads.
        let library = unsafe { Library::new(folder.path().join("launcher.so")) }.unwrap();
        let scratch = Tensor::empty(&device, [1 << 20])?;
        let loaded = Loaded {
            device,
            library,
            symbol: exported.symbol().to_owned(),
            scratch,
            _folder: folder,
        };
        loaded.pretend(90);
        Ok(loaded)
    }

    fn get<F: Copy>(&self, symbol: &str) -> F {
        // SAFETY: each test gives the type that the symbol has.
        *unsafe { self.library.get::<F>(symbol) }.unwrap()
    }

    fn pretend(&self, capability: i32) {
        if !on_gpu() {
            // SAFETY: they are variables of these types, and one thread uses the library.
            unsafe {
                *self.get::<*mut i32>("mock_capability") = capability;
                *self.get::<*mut u64>("mock_scratch") = self.scratch.address();
            }
        }
    }

    fn set(&self, variable: &str, value: bool) {
        // SAFETY: the mock's switches are `int`s, and one thread uses the library.
        unsafe { *self.get::<*mut i32>(variable) = value.into() };
    }

    /// The status, and without a GPU what the driver was asked. Nothing is simulated.
    fn ask<F: Copy>(&self, call: impl FnOnce(F) -> i32) -> (i32, String) {
        self.device.synchronize().unwrap();
        let status = call(self.get(&self.symbol));
        if on_gpu() {
            CudaContext::new(0).unwrap().default_stream().synchronize().unwrap();
            return (status, String::new());
        }
        assert_eq!(self.get::<extern "C" fn() -> i32>("mock_capture_mode")(), 0);
        // SAFETY: the notes end in a NUL.
        let notes = unsafe {
            CStr::from_ptr(self.get::<extern "C" fn() -> *const c_char>("mock_take_notes")())
        };
        (status, notes.to_str().unwrap().to_owned())
    }

    #[track_caller]
    fn run<F: Copy>(&self, call: impl FnOnce(F) -> i32) -> String {
        let (status, notes) = self.ask(call);
        assert_eq!(status, 0);
        for (entry, numbers) in
            notes.lines().filter_map(|line| line.strip_prefix("launch ")?.split_once(' '))
        {
            let numbers: Vec<u64> =
                numbers.split(' ').map(|number| number.parse().unwrap()).collect();
            simulate_entry(&self.device, entry, numbers[0] as u32, &numbers[1..]).unwrap();
        }
        notes
    }
}

fn activate(device: &Device, [tokens, d]: [usize; 2]) -> Result<()> {
    alloc::silu_and_mul(&Tensor::<f16>::empty(device, [tokens, 2 * d])?).map(drop)
}

fn multiply(device: &Device, [m, n, k]: [usize; 3]) -> Result<()> {
    alloc::mm(&Tensor::<f16>::empty(device, [m, k])?, &Tensor::empty(device, [k, n])?).map(drop)
}

/// `data/driver.c` can pretend to be any GPU.
fn skipped_without_pretence() -> bool {
    skipped_without_cc() || skipped_without(!on_gpu(), "the CPU")
}

/// The status and the entry of a GEMM of square matrices, on each of some GPUs.
fn product_on<const N: usize>(loaded: &Loaded, size: usize, gpus: [i32; N]) -> [(i32, String); N] {
    let (shape, strides) = ([size; 2], [size, 1]);
    let matrix = CTensor(256, 2, shape.as_ptr(), strides.as_ptr());
    gpus.map(|capability| {
        loaded.pretend(capability);
        let (status, notes) = loaded.ask(|f: Binary| f(DEFAULT, matrix, matrix, matrix));
        (status, entry(&notes).to_owned())
    })
}

fn entry(notes: &str) -> &str {
    notes.split(' ').find(|word| word.starts_with("nt_")).unwrap_or_default()
}

#[test]
fn the_launcher_picks_a_variant_that_is_right_for_any_view() -> Result<()> {
    if skipped_without_cc() {
        return Ok(());
    }
    let loaded = Loaded::new("act", &[[1, 64], [40, 64]], activate)?;
    let (whole, mut entries) = (digits::<f16>(&loaded.device, &[70, 130], 0)?, Vec::new());
    let packed = |tokens, d: usize| whole.as_strided([tokens, 2 * d], [2 * d, 1], 0);
    let views = [
        packed(1, 64)?,
        packed(40, 64)?,
        packed(70, 48)?,
        packed(5, 7)?,
        whole.slice(1, 1..129)?,
        whole.transpose(0, 1)?,
    ];
    for x in &views {
        let (tokens, d) = (x.shape()[0], x.shape()[1] / 2);
        let out = Guarded::<f16>::new(&loaded.device, &[tokens, d], &[d, 1], 0)?;
        entries.push(entry(&loaded.run(|f: Unary| f(DEFAULT, c(x), c(&out.inner)))).to_owned());
        assert_close(
            &out.inner,
            crate::activations::gated_reference(&values(x)?, d, |g, u| {
                crate::activations::silu(g) * u
            }),
        );
        out.check();
    }
    let same: Vec<_> = entries.windows(2).map(|pair| pair[0] == pair[1]).collect();
    assert!(on_gpu() || same == [false, true, false, true, true], "{entries:?}");
    Ok(())
}

#[test]
fn the_launcher_refuses_with_a_status() -> Result<()> {
    if skipped_without_cc() {
        return Ok(());
    }
    let loaded = Loaded::new("act", &[[40, 64]], activate)?;
    let (x, out) = (
        Tensor::<f16>::zeros(&loaded.device, [4, 32])?,
        Tensor::<f16>::zeros(&loaded.device, [4, 16])?,
    );
    let (x, out, none, negative) = (c(&x), c(&out), [0, 32, 0, 16], [4, usize::MAX]);
    let (vast, vast_out) = ([1 << 48, 1 << 48], [1 << 48, 1 << 47]);
    let shaped = |tensor: CTensor, shape: &[usize]| CTensor(tensor.0, 2, shape.as_ptr(), tensor.3);
    for (x, out, status) in [
        (x, x, BAD_SHAPES),
        (CTensor(x.0, 1, x.2, x.3), out, BAD_SHAPES),
        (CTensor(0, 2, x.2, x.3), out, BAD_SHAPES),
        (shaped(x, &negative), out, BAD_SHAPES),
        (CTensor(x.0 + 1, 2, x.2, x.3), out, NO_VARIANT),
        (shaped(x, &vast), shaped(out, &vast_out), NO_VARIANT),
        (shaped(x, &none), shaped(out, &none[2..]), 0),
    ] {
        assert_eq!(loaded.ask(|f: Unary| f(DEFAULT, x, out)), (status, String::new()));
    }
    if !on_gpu() {
        let on = |capability| {
            loaded.pretend(capability);
            loaded.ask(|f: Unary| f(DEFAULT, x, out))
        };
        assert_eq!(on(75), (NO_TARGET, String::new()));
        assert!(on(86) == on(120) && on(86) != on(90) && on(86).0 == 0);
        // Past 32 bits, aligned sizes take the general variant too.
        let (long, long_out, odd, odd_out) = ([1 << 27, 32], [1 << 27, 16], [4, 30], [4, 15]);
        let entry_for = |a, b| {
            entry(&loaded.ask(|f: Unary| f(DEFAULT, shaped(x, a), shaped(out, b))).1).to_owned()
        };
        assert_eq!(entry_for(&long, &long_out), entry_for(&odd, &odd_out));
        assert_ne!(entry_for(&long, &long_out), entry(&on(86).1));
    }
    Ok(())
}

#[test]
fn gemms_get_their_tensor_maps_and_scratch() -> Result<()> {
    if skipped_without_cc() {
        return Ok(());
    }
    let (plain, deep) = ([128, 64, 80], [3, 32, 32768]);
    let loaded = Loaded::new("mm", &[plain, deep], multiply)?;
    for sizes @ [m, n, k] in [plain, deep, [5, 7, 9]] {
        let (a, b) = (
            digits::<f16>(&loaded.device, &[m, k], 0)?,
            digits::<f16>(&loaded.device, &[k, n], 1)?,
        );
        let out = Tensor::<f16>::empty(&loaded.device, [m, n])?;
        let notes = loaded.run(|f: Binary| f(DEFAULT, c(&a), c(&b), c(&out)));
        assert_same(&out, multiplied(&values(&a)?, &values(&b)?, sizes));
        assert!(
            on_gpu() || sizes != plain || notes.contains("map type 1 sizes 80 128 stride 160"),
            "{notes}"
        );
        assert!(
            on_gpu() || sizes != deep || notes.starts_with("allocate") && notes.ends_with("free\n"),
            "{notes}"
        );
    }
    Ok(())
}

#[test]
fn each_gpu_gets_the_largest_variant_that_fits_its_shared_memory() -> Result<()> {
    if skipped_without_pretence() {
        return Ok(());
    }
    let loaded = Loaded::compile("mm", &export("mm", &[[4096; 3]], multiply)?, "-O0")?;
    let [sampled, larger, odd] =
        [4096, 8192, 4095].map(|size| product_on(&loaded, size, [80, 86, 87, 89, 90, 100, 120]));
    assert!(sampled.iter().chain(&odd).all(|(status, _)| *status == 0), "{sampled:?} {odd:?}");
    assert_eq!(sampled, larger);
    assert!(sampled.iter().zip(&odd).all(|(fast, general)| fast != general));
    let [sm_80, sm_86, sm_87, sm_89, _, sm_100, sm_120] = &sampled;
    assert!(sm_80 != sm_86 && [sm_87, sm_100] == [sm_80; 2] && [sm_89, sm_120] == [sm_86; 2]);
    Ok(())
}

#[test]
fn a_config_that_is_pinned_too_large_for_a_gpu_is_not_launched_there() -> Result<()> {
    if skipped_without_pretence() {
        return Ok(());
    }
    let config = [("bm", 128), ("bn", 128), ("bk", 64), ("stages", 4)];
    let config = config.into_iter().fold(Config::new(), |all, (name, value)| all.with(name, value));
    let pinned = |device: &Device, size| {
        let [a, b, mut out] = [(); 3].map(|()| Tensor::<f16>::empty(device, [size; 2]).unwrap());
        ops::Bmm::call(&a, &b, &mut out).pin(&config).launch()
    };
    let loaded = Loaded::compile("mm", &export("mm", &[1024], pinned)?, "-O0")?;
    assert_eq!(product_on(&loaded, 1024, [80, 86]).map(|(status, _)| status), [0, NO_TARGET]);
    Ok(())
}

#[test]
fn a_split_variant_leaves_large_products_to_the_general_one() -> Result<()> {
    if skipped_without_pretence() {
        return Ok(());
    }
    let loaded = Loaded::compile("mm", &export("mm", &[[32, 32, 32768]], multiply)?, "-O0")?;
    for (size, is_split) in [(32, true), (8192, false)] {
        let shapes = [[size, 32768], [32768, size], [size, size]];
        let strides = shapes.map(|[_, columns]| [columns, 1]);
        let [a, b, out] =
            [0, 1, 2].map(|at| CTensor(256, 2, shapes[at].as_ptr(), strides[at].as_ptr()));
        let (status, notes) = loaded.ask(|f: Binary| f(DEFAULT, a, b, out));
        assert_eq!((status, notes.starts_with("allocate")), (0, is_split), "{notes}");
    }
    Ok(())
}

#[test]
fn without_memory_pools_scratch_is_freed_after_a_wait() -> Result<()> {
    if skipped_without_pretence() {
        return Ok(());
    }
    let sizes @ [m, n, k] = [3, 32, 32768];
    let loaded = Loaded::new("mm", &[sizes], multiply)?;
    let (a, b) = (digits::<f16>(&loaded.device, &[m, k], 0)?, digits(&loaded.device, &[k, n], 1)?);
    let out = Tensor::<f16>::empty(&loaded.device, [m, n])?;
    let call = |f: Binary| f(DEFAULT, c(&a), c::<f16>(&b), c(&out));
    loaded.set("mock_lacks_pools", true);
    let notes = loaded.run(call);
    assert!(notes.starts_with("allocate\n") && notes.ends_with("\nwait\nfree\n"), "{notes}");
    assert_same(&out, multiplied(&values(&a)?, &values(&b)?, sizes));
    loaded.set("mock_capturing", true);
    assert_eq!(loaded.ask(call), (900, String::new()));
    Ok(())
}

#[test]
fn a_launcher_releases_early_only_if_it_is_compiled_to() -> Result<()> {
    if skipped_without_pretence() {
        return Ok(());
    }
    let exported = export("act", &[[4, 16]], activate)?;
    let (input, output) = ([4, 32, 32, 1], [4, 16, 16, 1]);
    let [x, out] =
        [&input, &output].map(|sizes| CTensor(256, 2, sizes.as_ptr(), sizes[2..].as_ptr()));
    let [usual, early] = ["-O0", "-DNINETOOTH_EARLY_RELEASE"].map(|flag| {
        Loaded::compile("act", &exported, flag).unwrap().ask(|f: Unary| f(DEFAULT, x, out)).1
    });
    let words = usual.split_whitespace().zip(early.split_whitespace());
    assert_eq!(words.filter(|(a, b)| a != b).collect::<Vec<_>>(), [("0", "1")]);
    Ok(())
}

#[test]
fn a_launchers_first_call_does_not_spoil_a_capture() -> Result<()> {
    if skipped_without_cc() || skipped_without_gpu() {
        return Ok(());
    }
    let negate = |device: &Device, ()| alloc::neg(&Tensor::<i32>::empty(device, [4])?).map(drop);
    let (loaded, _alone) = (Loaded::new("neg", &[()], negate)?, alone_in_context());
    let (x, out) = (counting::<i32>(&loaded.device, &[4])?, filled(&loaded.device, &[4], 7.0)?);
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    assert_eq!(
        loaded.get::<Unary>(&loaded.symbol)(stream.cu_stream().cast(), c(&x), c::<i32>(&out)),
        0
    );
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    graph.launch().and_then(|()| stream.synchronize()).unwrap();
    assert_eq!(out.to_vec()?, [0, -1, -2, -3]);
    Ok(())
}

#[test]
fn names_stay_text_and_scalars_keep_their_types() -> Result<()> {
    if skipped_without_cc() {
        return Ok(());
    }
    let kernel = Kernel::new(
        "*/ #error ??/\n\"é",
        |n: Sym, a: Tile<i8>, b: Tile<f64>, out: ViewMut<f64>| {
            require!(n <= 100);
            apply(out.tile(block_size("/* */ int")), |out| {
                out.store(a.to::<f64>() * b + n.to::<f64>())
            });
        },
    );
    let loaded = Loaded::new("int", &[()], |device, ()| {
        kernel.call((3, 1, 1.0, &mut Tensor::empty(device, [9])?)).launch()
    })?;
    let out = Tensor::<f64>::empty(&loaded.device, [5])?;
    type Function = extern "C" fn(Stream, i64, i8, f64, CTensor) -> i32;
    loaded.run(|f: Function| f(DEFAULT, 7, -2, 0.25, c(&out)));
    assert_same(&out, [6.5; 5]);
    assert_eq!(loaded.ask(|f: Function| f(DEFAULT, 101, 0, 0.0, c(&out))).0, BAD_SHAPES);
    Ok(())
}

#[test]
fn the_same_input_gives_the_same_bytes_and_another_another_symbol() -> Result<()> {
    let [first, again, other] = [[[1, 64], [40, 64]], [[40, 64], [1, 64]], [[1, 64], [400, 64]]]
        .map(|samples| export("act", &samples, activate).unwrap());
    assert!(first.files().eq(again.files()));
    assert!(first.symbol().starts_with("nt_act_") && first.symbol() != other.symbol());
    for (name, text) in first.files().filter(|(name, _)| name.ends_with(".ptx")) {
        assemble(text, name.split('.').nth(1).unwrap());
    }
    Ok(())
}

#[test]
fn the_example_in_c_needs_only_the_driver() -> Result<()> {
    if skipped_without_cc() || skipped_without_gpu() {
        return Ok(());
    }
    let sample =
        |device: &Device, d| alloc::silu_and_mul(&Tensor::<bf16>::empty(device, [1, d])?).map(drop);
    let folder = tempfile::tempdir().unwrap();
    export("silu_and_mul", &[128], sample)?.write(&folder)?;
    std::fs::write(folder.path().join("main.c"), include_str!("../../examples/exported.c"))
        .unwrap();
    cc(&folder, "-O1 main.c silu_and_mul.c -l:libcuda.so.1");
    let output = Command::new(folder.path().join("a.out")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "0 and 10: right\n", "{output:?}");
    Ok(())
}

#[test]
fn a_config_that_the_gpu_tuned_is_exported() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let folder = tempfile::tempdir().unwrap();
    let device =
        builder().arch("sm_80").cache_dir(folder.path()).tune(Tune::On).max_configs(4).build()?;
    activate(&device, [16, 64])?;
    let tuned = device.cache().configs()?;
    let expected = format!("{} (tuned)", tuned[0].config);
    let exported = Export::new("act", &["sm_80"])?
        .configs(tuned)
        .sample(|device| activate(device, [15, 64]))?
        .finish()?;
    assert!(exported.files().any(|(_, text)| text.contains(&expected)));
    Ok(())
}

#[test]
fn exports_that_make_no_sense_are_refused() -> Result<()> {
    let new = || Export::new("act", &["sm_80"]);
    assert_refused(Export::new("../act", &["sm_80"]), ErrorKind::Argument, &["../act", "letters"]);
    assert_refused(Export::new("act", &["sm_1"]), ErrorKind::Setting, &["sm_1"]);
    assert_refused(new()?.finish(), ErrorKind::Argument, &["needs a sample"]);
    let twice = |device: &Device| activate(device, [1, 8]).and(activate(device, [2, 8]));
    assert_refused(
        new()?.sample(twice),
        ErrorKind::Argument,
        &["one kernel", "silu_and_mul, silu_and_mul"],
    );
    let other = |device: &Device| alloc::neg(&Tensor::<f32>::empty(device, [4])?).map(drop);
    let mixed = new()?.sample(|device| activate(device, [1, 8]))?.sample(other)?.finish();
    assert_refused(mixed, ErrorKind::Argument, &["neg", "silu_and_mul", "different parameters"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_refused(
        new()?.sample(other)?.finish()?.write(file.path()),
        ErrorKind::Argument,
        &["cannot write"],
    );
    Ok(())
}
