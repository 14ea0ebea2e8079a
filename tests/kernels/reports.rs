//! What `explain` says about fast paths, as data and as text, and line information.

use ninetooth::arrange::matrix_product;
use ninetooth::prelude::*;
use ninetooth::report::{Apply, FastPath, MmaKind, Route};
use ninetooth::{Result, ops};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Twist {
    None,
    ComputesBoth,
    ReadsAccumulator,
    LoopsWithWhile,
}

impl ninetooth::Constexpr for Twist {
    fn key(self) -> u64 {
        self as u64
    }
}

#[kernel]
fn twisted<T: Float>(
    #[shape(m, k)] a: &Tensor<T>,
    #[shape(k, n)] b: &Tensor<T>,
    #[shape(1)] steps: &Tensor<i32>,
    #[constexpr] twist: Twist,
    #[shape(m, n)] out: &mut Tensor<T>,
) {
    let is = |wanted: Twist| twist == wanted;
    let [computes, reads, whiles] =
        [Twist::ComputesBoth, Twist::ReadsAccumulator, Twist::LoopsWithWhile].map(is);
    apply(matrix_product(a, b, out), |a, b, out| {
        let mut sum = zeros::<T::Acc>(out.shape());
        let mut left = steps.at(0).load().or(0);
        for i in 0..a.size(0) {
            let right = b.at(i).load(); // The load of b.
            let operand = |tile: Tile<T>| if computes { -tile } else { tile };
            sum += dot(operand(a.at(i).load()), operand(right)); // The dot.
            if reads {
                sum = sum.max(0.0);
            }
        }
        if whiles {
            while left > 0 {
                sum += dot(a.at(0).load(), b.at(0).load()); // The dot in a `while`.
                left -= 1;
            }
        }
        out.store(sum);
    });
}

/// The line of this file that ends in a comment.
fn line_of(comment: &str) -> u32 {
    let ending = format!("// {comment}");
    1 + include_str!("reports.rs").lines().position(|line| line.ends_with(&ending)).unwrap() as u32
}

fn config(bm: usize, warps: usize) -> Config {
    let blocks = Config::new().with("bm", bm).with("bn", 64).with("bk", 32);
    blocks.with("warps", warps).with("stages", 3).with("cluster", 1)
}

/// The report of a GEMM on Hopper whose left operand has rows that are `pitch` apart, and its text.
fn report<T: Float>(twist: Twist, pitch: usize, config: &Config) -> Result<(Apply, String)> {
    let device = Device::offline("sm_90a")?;
    let a = Tensor::<T>::empty(&device, [512, pitch])?.slice(1, ..512)?;
    let [b, mut out] = [(); 2].map(|()| Tensor::empty(&device, [512, 512]).unwrap());
    let steps = Tensor::empty(&device, [1])?;
    let launch = device
        .report(|| Twisted::call(&a, &b, &steps, twist, &mut out).pin(config).launch())?
        .remove(0);
    assert_eq!((&launch.config, launch.time), (config, None));
    Ok((launch.applies[0].clone(), launch.to_string()))
}

#[test]
fn a_plain_gemm_refuses_nothing_and_accounts_for_its_shared_memory() -> Result<()> {
    let (apply, text) = report::<f16>(Twist::None, 512, &config(64, 4))?;
    assert_eq!(apply.refusals, []);
    let [dot] = &apply.dots[..] else { panic!("{text}") };
    assert_eq!(
        (dot.kind, dot.shape, &*dot.instruction),
        (MmaKind::Wgmma, [64, 64, 32], "wgmma.m64n64k16.f16")
    );
    assert_eq!((dot.location.file(), dot.location.line()), (file!(), line_of("The dot.")));
    assert!(
        apply.accesses.len() == 3
            && apply.accesses.iter().all(|access| matches!(access.route, Route::Tma { .. }))
    );
    // Three stages of two tiles, two mbarriers for each, and the whole output tile.
    let buffers: Vec<_> =
        apply.buffers.iter().map(|buffer| (&*buffer.name, buffer.bytes)).collect();
    assert_eq!(
        buffers,
        [("3 stages of b, a", 3 * 2 * 4096), ("mbarriers", 48), ("epilogue buffers of out", 8192)]
    );
    assert_eq!((apply.programs, apply.threads, apply.shared_bytes), (64, 256, 24576 + 1024 + 8192));
    // 1.5 MiB, and 2 * 512^3 operations.
    assert!(
        text.contains("1.57 MB") && text.contains("0.27 GFLOP") && !text.contains(" 0 cut by"),
        "{text}"
    );
    Ok(())
}

#[test]
fn each_refusal_has_its_reason_and_its_line() -> Result<()> {
    use FastPath::*;
    let usual = config(64, 4);
    let cases = [
        (report::<f32>(Twist::None, 512, &usual)?, TensorCores, "dot_tf32", Some("The dot.")),
        (
            report::<f16>(Twist::None, 512, &config(32, 4))?,
            Wgmma,
            "32, 64 and 32",
            Some("The dot."),
        ),
        (report::<f16>(Twist::None, 512, &config(64, 2))?, Wgmma, "4 warps", Some("The dot.")),
        (
            report::<f16>(Twist::None, 516, &usual)?,
            Tma,
            "no multiple of 16 bytes",
            Some("The dot."),
        ),
        (
            report::<f16>(Twist::ComputesBoth, 512, &usual)?,
            DirectOperand,
            "computed",
            Some("The dot."),
        ),
        (
            report::<f16>(Twist::LoopsWithWhile, 512, &usual)?,
            Pipelining,
            "`while`",
            Some("The dot in a `while`."),
        ),
        (report::<f16>(Twist::ReadsAccumulator, 512, &usual)?, Overlap, "sum += dot", None),
        (
            report::<f16>(Twist::None, 512, &usual.clone().with("stages", 1))?,
            Overlap,
            "stages = 1",
            None,
        ),
    ];
    for ((apply, text), path, words, comment) in cases {
        let refusal = apply
            .refusals
            .iter()
            .find(|refusal| refusal.path == path && refusal.reason.contains(words));
        let location =
            refusal.unwrap_or_else(|| panic!("no {path:?} with {words:?} in:\n{text}")).location;
        assert!(
            location.file() == file!()
                && comment.is_none_or(|comment| location.line() == line_of(comment)),
            "{text}"
        );
        // Refusals come before all else of an `apply`, and the space comes last.
        let places = [&format!("! no {path} for"), "  dot [", "bytes of shared memory", "space:"]
            .map(|part| text.find(part));
        assert!(places[0].is_some() && places.is_sorted(), "{text}");
    }
    Ok(())
}

#[test]
fn an_unaligned_operand_shows_its_route_and_its_width() -> Result<()> {
    let route = |pitch| -> Result<_> {
        let (apply, _) = report::<f16>(Twist::None, pitch, &config(64, 4))?;
        Ok(apply.accesses.into_iter().find(|access| access.tensor == "a").unwrap())
    };
    assert!(matches!(route(516)?.route, Route::CpAsync { bytes: 8, .. }));
    let odd = route(513)?;
    assert!(matches!(odd.route, Route::ProducerRegisters { bytes: 2, .. }));
    assert!(odd.narrowed_because.unwrap().contains("513"));
    Ok(())
}

#[test]
fn a_gpu_gives_a_time_and_registers_and_leaves_the_output_alone() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let device = hardware();
    let (x, mut out) = (counting::<f32>(&device, &[64])?, filled(&device, &[64], 7.0)?);
    let launch = device.report(|| ops::neg(&x, &mut out))?.remove(0);
    assert!(launch.time.is_some() && launch.applies[0].registers.is_some(), "{launch}");
    assert_eq!(launch.applies[0].spills, Some(false));
    assert!(launch.to_string().contains("µs, against a bound of"), "{launch}");
    assert_same(&out, [7.0; 64]);
    Ok(())
}

#[test]
fn line_information_is_added_on_request_and_changes_nothing_else() -> Result<()> {
    if skipped_without_gpu() {
        return Ok(());
    }
    let folder = tempfile::tempdir().unwrap();
    let module = |line_info: bool| -> Result<String> {
        let dump = folder.path().join(line_info.to_string());
        let device = builder()
            .cache_dir(folder.path())
            .dump_dir(&dump)
            .line_info(line_info)
            .tune(ninetooth::Tune::Off)
            .build()?;
        let (a, b) = (digits::<f16>(&device, &[64, 64], 1)?, digits(&device, &[64, 64], 2)?);
        let (steps, mut out) = (Tensor::zeros(&device, [1])?, Tensor::empty(&device, [64, 64])?);
        Twisted::call(&a, &b, &steps, Twist::None, &mut out).pin(&config(64, 4)).launch()?;
        assert_same(&out, multiplied(&values(&a)?, &values(&b)?, [64; 3]));
        let mut paths = std::fs::read_dir(dump).unwrap().map(|entry| entry.unwrap().path());
        let path = paths.find(|path| path.extension().is_some_and(|extension| extension == "ptx"));
        Ok(std::fs::read_to_string(path.unwrap()).unwrap())
    };
    let (plain, with_lines) = (module(false)?, module(true)?);
    let is_directive =
        |line: &&str| line.starts_with(".file") || line.trim_start().starts_with(".loc ");
    assert!(with_lines.lines().filter(|line| !is_directive(line)).eq(plain.lines()));
    let (before_mma, _) = with_lines.split_once("mma").unwrap();
    let location: Vec<_> =
        before_mma.lines().rfind(is_directive).unwrap().split_whitespace().collect();
    assert_eq!(location[2], line_of("The dot.").to_string());
    assert!(with_lines.contains(&format!(".file {} \"{}\"", location[1], file!())));
    let target = plain.lines().find_map(|line| line.strip_prefix(".target ")).unwrap();
    for ptxas in assemblers() {
        let (_, object) = run_ptxas(&ptxas, &with_lines, target, &["-lineinfo"]);
        assert!(object.windows(10).any(|name| name == b"reports.rs"));
    }
    Ok(())
}
