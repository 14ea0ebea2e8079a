//! `dot`: every type, MMA instruction and way of loading, against sums in `f64`.

use ninetooth::ops::Bmm;
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};
use rand::RngExt;

use crate::support::*;

#[kernel]
pub fn mm<T: Number, U: Number>(
    #[shape(m, k)] a: &Tensor<T>,
    #[shape(k, n)] b: &Tensor<T>,
    #[shape(m, n)] c: &mut Tensor<U>,
) {
    let (bm, bn, bk) = (block_size("bm"), block_size("bn"), block_size("bk"));
    let c = c.tile((bm, bn));
    let a = a.tile((bm, bk)).tile((1, ..)).expand((.., c.size(1))).inner(|a| a.squeeze(0));
    let b = b.tile((bk, bn)).tile((.., 1)).expand((c.size(0), ..)).inner(|b| b.squeeze(1));
    apply((a, b, c), |a, b, c| {
        let mut accumulator = zeros::<T::Acc>(c.shape());
        for i in 0..a.size(0) {
            accumulator += dot(a.at(i).load(), b.at(i).load());
        }
        c.store(accumulator);
    });
}

pub fn config([bm, bn, bk, warps, stages, cluster]: [usize; 6]) -> Config {
    let blocks = Config::new().with("bm", bm).with("bn", bn).with("bk", bk);
    blocks.with("warps", warps).with("stages", stages).with("cluster", cluster)
}

/// How a matrix lies inside a buffer of NaN.
#[derive(Clone, Copy, Debug)]
enum Layout {
    /// Each row, or each column, starts at a multiple of 16 bytes.
    Rows,
    Columns,
    /// Rows of an odd length, from an odd address.
    Misaligned,
}

fn guarded<T: Float>(
    device: &Device,
    [rows, columns]: [usize; 2],
    layout: Layout,
) -> Result<Guarded<T>> {
    let padded = |length: usize| (length + 1).next_multiple_of(16);
    match layout {
        Layout::Rows => Guarded::new(device, &[rows, columns], &[padded(columns), 1], 0),
        Layout::Columns => Guarded::new(device, &[rows, columns], &[1, padded(rows)], 0),
        Layout::Misaligned => Guarded::new(device, &[rows, columns], &[padded(columns) + 1, 1], 1),
    }
}

/// Checks one GEMM of guarded matrices, under the configs that `choose` picks from the space.
fn check<T: Float, U: Float>(
    device: &Device,
    [m, n, k]: [usize; 3],
    layouts: [Layout; 3],
    choose: impl Fn(Vec<Config>) -> Vec<Config>,
) -> Result<()> {
    let (mut a, mut b) =
        (guarded::<T>(device, [m, k], layouts[0])?, guarded::<T>(device, [k, n], layouts[1])?);
    ninetooth::ops::copy(&digits::<T>(device, &[m, k], 1)?, &mut a.inner)?;
    ninetooth::ops::copy(&digits::<T>(device, &[k, n], 2)?, &mut b.inner)?;
    let expected = multiplied(&values(&a.inner)?, &values(&b.inner)?, [m, n, k]);
    let configs = choose(
        Bmm::call(&a.inner, &b.inner, &mut guarded::<U>(device, [m, n], layouts[2])?.inner)
            .configs()?,
    );
    in_parallel(&configs, |config| {
        println!("{} {:?} {layouts:?} {config}", T::DTYPE, [m, n, k]);
        let mut c = guarded::<U>(device, [m, n], layouts[2])?;
        Bmm::call(&a.inner, &b.inner, &mut c.inner).pin(config).launch()?;
        assert_same(&c.inner, expected.iter().copied());
        c.check();
        Ok(())
    })
}

fn only(configs: &[[usize; 6]]) -> impl Fn(Vec<Config>) -> Vec<Config> {
    |_| configs.iter().copied().map(config).collect()
}

#[test]
fn each_mma_instruction_takes_each_layout() {
    use Layout::*;
    on_each_target(|device| {
        for layouts in [
            [Rows; 3],
            [Rows, Columns, Rows],
            [Columns, Rows, Columns],
            [Misaligned; 3],
            [Misaligned, Columns, Rows],
        ] {
            check::<bf16, f32>(
                device,
                [70, 40, 56],
                layouts,
                only(&[[64, 32, 16, 4, 2, 1], [32, 16, 32, 2, 3, 1]]),
            )?;
        }
        check::<f16, f16>(
            device,
            [33, 24, 24],
            [Rows, Rows, Columns],
            only(&[[64, 16, 16, 4, 1, 1], [16, 16, 16, 8, 2, 1]]),
        )
    });
}

#[test]
fn clusters_share_tiles_even_where_the_grid_is_odd() {
    on_each_device(|device| {
        let configs = [[128, 128, 64, 8, 3, 2], [64, 128, 32, 8, 2, 2], [64, 16, 128, 4, 2, 2]];
        check::<bf16, bf16>(device, [300, 136, 136], [Layout::Rows; 3], only(&configs))?;
        check::<f16, f32>(device, [130, 72, 200], [Layout::Columns; 3], only(&configs[1..]))
    });
}

/// Each block alternates between whole and ragged programs, with fewer and with more iterations
/// than stages. So the out-of-bounds part of a stage has previously held data, other zeros, and the
/// same zeros.
#[test]
fn what_a_ragged_tile_lacks_is_zero_whatever_its_stage_held() {
    use Layout::*;
    on_each_device(|device| {
        let m = if on_real_gpu() { 9001 } else { 201 };
        let configs = [[64, 96, 16, 4, 3, 1], [64, 192, 64, 4, 2, 2], [128, 48, 16, 8, 4, 2]];
        check::<f16, f16>(device, [m, 200, 104], [Rows; 3], only(&configs))?;
        check::<bf16, bf16>(
            device,
            [m, 101, 9],
            [Columns, Columns, Misaligned],
            only(&configs[..2]),
        )
    });
}

/// On a GPU, `NINETOOTH_TEST_CASES` can ask for all of the space.
#[test]
fn configs_from_all_over_the_space_agree() {
    use Layout::*;
    on_each_device(|device| {
        let spread = |configs: Vec<Config>| {
            configs
                .iter()
                .step_by(configs.len().div_ceil(cases(if on_real_gpu() { 40 } else { 4 })))
                .cloned()
                .collect()
        };
        let size = if on_real_gpu() { [1000, 600, 520] } else { [72, 88, 104] };
        check::<bf16, bf16>(device, size, [Rows; 3], spread)?;
        check::<f16, f32>(device, size.map(|size| size + 3), [Columns, Columns, Rows], spread)?;
        check::<f16, f16>(device, [67, 45, 99], [Misaligned; 3], spread)?;
        check::<bf16, bf16>(device, [40, 24, 0], [Rows; 3], spread)
    });
}

#[test]
fn loops_over_1_3_and_13_tiles_of_k_wrap_the_pipeline() {
    on_each_target(|device| {
        let configs = [[64, 16, 16, 4, 4, 1], [16, 16, 16, 1, 2, 1]];
        [16, 48, 208].into_iter().try_for_each(|k| {
            check::<f16, f32>(device, [64, 48, k], [Layout::Rows; 3], only(&configs))
        })
    });
}

#[test]
fn every_type_multiplies() {
    fn integers<T: Number, U: Number>(device: &Device) -> Result<()> {
        let (a, b) = (
            digits::<T>(device, &[70, 80], 1)?,
            digits::<T>(device, &[48, 80], 2)?.transpose(0, 1)?,
        );
        for (b, bm) in [(&b, 64), (&b, 16), (&ninetooth::ops::alloc::copy(&b)?, 64)] {
            let mut c = Tensor::<U>::zeros(device, [70, 48])?;
            Mm::call(&a, b, &mut c).pin(&config([bm, 32, 32, 4, 2, 1])).launch()?;
            assert_same(&c, multiplied(&values(&a)?, &values(b)?, [70, 48, 80]));
        }
        Ok(())
    }
    on_each_target(|device| {
        integers::<i8, i32>(device)?;
        integers::<u8, u32>(device)?;
        integers::<i64, i64>(device)?;
        integers::<F8E4M3, f32>(device)?;
        integers::<F8E5M2, f32>(device)?;
        integers::<f32, f32>(device)?;
        integers::<f64, f64>(device)
    });
}

/// One program, whose operands are loaded or computed. B is transposed.
#[kernel]
fn whole(
    #[shape(m, k)] a: &Tensor<f16>,
    #[shape(n, k)] b: &Tensor<f16>,
    #[shape(m, n)] c: &mut Tensor<f32>,
    #[constexpr] left: bool,
    #[constexpr] right: bool,
) {
    apply((a.tile((.., ..)), b.tile((.., ..)), c.tile((.., ..))), |a, b, c| {
        let (a, b) = (a.load(), b.load());
        c.store(dot(if left { a + 1.0 } else { a }, if right { b + 1.0 } else { b }.transpose()));
    });
}

#[test]
fn operands_have_any_extents_and_come_from_anywhere() {
    on_each_target(|device| {
        for [m, n, k] in
            [[1, 1, 1], [3, 5, 7], [16, 8, 16], [47, 24, 45], [64, 80, 48], [192, 16, 32]]
        {
            let (a, b) = (digits::<f16>(device, &[m, k], 1)?, digits::<f16>(device, &[n, k], 2)?);
            for (left, right, warps) in
                [(false, false, 4), (true, false, 4), (false, true, 8), (true, true, 2)]
            {
                println!("{:?} {left} {right}", [m, n, k]);
                let plus = |tensor, one: bool| {
                    values(tensor)
                        .map(|all| all.iter().map(|x| x + f64::from(one)).collect::<Vec<_>>())
                };
                let (mut c, columns) = (Tensor::zeros(device, [m, n])?, b.transpose(0, 1)?);
                Whole::call(&a, &b, &mut c, left, right)
                    .pin(&Config::new().with("warps", warps))
                    .launch()?;
                assert_same(&c, multiplied(&plus(&a, left)?, &plus(&columns, right)?, [m, n, k]));
            }
        }
        Ok(())
    });
}

#[test]
fn f32_is_exact_unless_tf32_is_asked_for() {
    #[kernel]
    fn square(
        #[shape(64, 64)] a: &Tensor<f32>,
        #[shape(64, 64)] b: &Tensor<f32>,
        #[shape(64, 64)] c: &mut Tensor<f32>,
        #[constexpr] allow_tf32: bool,
    ) {
        apply((a.tile((64, 64)), b.tile((64, 64)), c.tile((64, 64))), |a, b, c| {
            c.store(if allow_tf32 {
                dot_tf32(a.load(), b.load())
            } else {
                dot(a.load(), b.load())
            });
        });
    }
    on_each_target(|device| {
        let (a, mut c) =
            (filled(device, &[64, 64], 1.000244140625)?, Tensor::zeros(device, [64, 64])?);
        let identity = tensor::<f32>(device, &[64, 64], (0..).map(|at| f64::from(at % 65 == 0)))?;
        square(&a, &identity, &mut c, false)?;
        assert_same(&c, [1.000244140625; 4096]);
        let (a, b) = (digits(device, &[64, 64], 1)?, digits::<f32>(device, &[64, 64], 2)?);
        for (b, warps) in [(&b.transpose(0, 1)?, 4), (&b.transpose(0, 1)?, 2), (&b, 4)] {
            Square::call(&a, b, &mut c, true).pin(&Config::new().with("warps", warps)).launch()?;
            assert_same(&c, multiplied(&values(&a)?, &values(b)?, [64; 3]));
        }
        Ok(())
    });
}

/// `b` is NaN at the positions along K that `a` lacks, and `a` is infinite in a row that it lacks.
#[test]
fn a_k_that_either_operand_lacks_adds_nothing() {
    #[kernel]
    fn kept(a: &Tensor<f16>, b: &Tensor<f16>, c: &mut Tensor<f32>, kept_k: usize) {
        apply((a.tile((16, 16)), b.tile((16, 16)), c.tile((16, 16))), |a, b, c| {
            let a = a.load().keep(arange(16) < kept_k).keep(arange(16).unsqueeze(1) > 0);
            c.store(dot(a, b.load()).or(-1.0));
        });
    }
    on_each_target(|device| {
        let a =
            tensor(device, &[16, 16], (0..).map(|at| if at < 16 { f64::INFINITY } else { 2.0 }))?;
        let b =
            tensor(device, &[16, 16], (0..).map(|at| if at < 5 * 16 { 3.0 } else { f64::NAN }))?;
        let mut c = Tensor::zeros(device, [16, 16])?;
        kept(&a, &b, &mut c, 5)?;
        assert_same(&c, (0..256).map(|at| if at < 16 { -1.0 } else { 30.0 }));
        Ok(())
    });
}

/// One `dot` has another's accumulator as an operand, and one has a tensor that the program has
/// just written.
#[test]
fn dots_chain_through_registers_and_memory() {
    #[kernel]
    fn cube(#[shape(n, n)] a: &Tensor<f16>, #[shape(n, n)] c: &mut Tensor<f16>, times: usize) {
        apply((a.tile((.., ..)), c.tile((.., ..))), |a, c| {
            c.store(dot(dot(a.load(), a.load()).to::<f16>(), a.load()));
            for _ in 0..times {
                if c.load().amax(0).amax(1) > 0.0 {
                    c.store(dot(a.load().transpose(), c.load()));
                }
            }
        });
    }
    on_each_target(|device| {
        let shift =
            |by: usize| (0..64 * 64).map(move |at| f64::from((at / 64 + by) % 64 == at % 64));
        let (a, mut c) = (tensor(device, &[64, 64], shift(5))?, Tensor::zeros(device, [64, 64])?);
        for warps in [2, 4, 8] {
            Cube::call(&a, &mut c, 2).pin(&Config::new().with("warps", warps)).launch()?;
            assert_same(&c, shift(5));
        }
        Ok(())
    });
}

#[test]
fn a_gemm_gets_tma_and_falls_back_by_itself() {
    let device = Device::offline("sm_90a").unwrap();
    let ptx = |arch: &str, width: usize| {
        let [a, b, mut c] =
            [(); 3].map(|()| Tensor::<bf16>::empty(&device, [width, width]).unwrap());
        let whole = Config::new().with("splits", 1);
        let module = Mm::call(&a, &b, &mut c).pin(&whole).ptx(arch).unwrap();
        assemble(&module, arch);
        module
    };
    let has = |module: String, words: &[&str]| {
        words.iter().map(|word| module.contains(word)).collect::<Vec<_>>()
    };
    let words =
        ["wgmma", "cp.async.bulk.tensor", "multicast", "cp.async.c", "mma.sync", "ldmatrix", "fma"];
    // A cluster is faster where rows straddle cache lines.
    assert_eq!(has(ptx("sm_90a", 4096), &words), [true, true, false, false, false, false, false]);
    assert_eq!(has(ptx("sm_90a", 4104), &words), [true, true, true, false, false, false, false]);
    assert_eq!(has(ptx("sm_90a", 4098), &words), [true, false, false, true, false, true, false]);
    assert_eq!(has(ptx("sm_80", 4096), &words), [false, false, false, true, true, true, false]);
    assert_eq!(has(ptx("sm_120", 4096), &words), [false, true, false, false, true, true, false]);
    assert_eq!(has(ptx("sm_75", 4096), &words), [false, false, false, false, false, false, true]);
}

#[test]
fn configs_and_shapes_that_make_no_sense_are_refused() {
    #[kernel]
    fn crooked(a: &Tensor<f32>, c: &mut Tensor<f32>, #[constexpr] flat: bool) {
        apply((a.tile((16, 8)), c.tile((16, 8))), |a, c| {
            c.store(dot(a.load(), if flat { a.load().reshape(128) } else { a.load() }));
        });
    }
    let device = Device::offline("sm_90a").unwrap();
    let [a, b, mut c] = [(); 3].map(|()| Tensor::<bf16>::empty(&device, [1024, 1024]).unwrap());
    let deep = Mm::call(&a, &b, &mut c).pin(&config([128, 256, 64, 8, 5, 1])).launch();
    assert_refused(deep, ErrorKind::Config, &["stages", "245760", "232448"]);
    let [a, b, mut c] = [(); 3].map(|()| Tensor::<f64>::empty(&device, [1024, 1024]).unwrap());
    let wide = Mm::call(&a, &b, &mut c).pin(&config([128, 128, 16, 4, 2, 1])).launch();
    assert_refused(wide, ErrorKind::Config, &["32768 registers", "24576"]);
    let [a, mut c] = [(); 2].map(|()| Tensor::empty(&device, [16, 8]).unwrap());
    assert_refused(
        crooked(&a, &mut c, false),
        ErrorKind::Shape,
        &["[16, 8] by one of [16, 8]", "products.rs"],
    );
    assert_refused(crooked(&a, &mut c, true), ErrorKind::Shape, &["two dimensions", "[128]"]);
}

/// Any config that can be pinned, the hopeless ones too, on any shape and layout.
#[test]
fn random_gemms_are_right_or_refused() {
    for seed in 0..cases(10) as u64 {
        let mut generator = generator(seed);
        let mut pick = |values: &[usize]| values[generator.random_range(0..values.len())];
        let size = [(); 3].map(|()| pick(&[0, 16, 48, 64, 128]) + pick(&[0, 1, 2, 8, 16, 24]));
        let layouts = [(); 3].map(|()| {
            [Layout::Rows, Layout::Columns, Layout::Misaligned][pick(&[0, 0, 0, 1, 1, 2])]
        });
        let [bm, bn, bk] = [
            &[16, 32, 64, 64, 128, 256][..],
            &[16, 32, 48, 64, 80, 96, 128, 160, 256, 512],
            &[16, 32, 64, 128],
        ]
        .map(&mut pick);
        let pinned =
            [[bm, bn, bk, pick(&[1, 2, 4, 4, 8, 8, 16]), pick(&[1, 2, 2, 3, 5]), pick(&[1, 2])]];
        let check =
            [check::<f16, f32>, check::<bf16, bf16>, check::<F8E4M3, f16>, check::<f32, f32>]
                [pick(&[0, 0, 1, 1, 2, 3])];
        let target = ["sm_90a", "sm_80", "sm_120", "sm_75"][pick(&[0, 0, 0, 0, 1, 1, 2, 3])];
        on_devices(&[target], |device| {
            match check(device, size.map(|size| size.max(1)), layouts, only(&pinned)) {
                Err(error) if error.kind() == ErrorKind::Config => Ok(()),
                outcome => outcome,
            }
        });
    }
}
