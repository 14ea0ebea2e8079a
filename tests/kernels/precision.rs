//! The options that trade accuracy for speed.

use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result, allow_fma_contraction, dot_fast_fp8};

use crate::support::*;

#[test]
fn products_and_sums_are_contracted_only_where_that_is_allowed() {
    #[kernel]
    fn forms(
        #[shape(n)] a: &Tensor<f32>,
        #[shape(n)] b: &Tensor<f32>,
        #[shape(n)] c: &Tensor<f32>,
        #[constexpr] contracts: bool,
        #[shape(4, n)] out: &mut Tensor<f32>,
    ) {
        if contracts {
            allow_fma_contraction();
        }
        let rows = [0, 1, 2, 3].map(|row| out.index(0, row).tile(64));
        apply(([a, b, c].map(|x| x.tile(64)), rows), |inputs, rows| {
            let [a, b, c] = inputs.map(|x| x.load());
            let results = [a * b + c, c + a * b, a * b - c, c - a * b];
            rows.into_iter().zip(results).for_each(|(row, result)| row.store(result));
        });
    }

    type Form = fn(f32, f32, f32) -> f32;
    let fused: [Form; 4] = [
        |a, b, c| a.mul_add(b, c),
        |a, b, c| a.mul_add(b, c),
        |a, b, c| a.mul_add(b, -c),
        |a, b, c| (-a).mul_add(b, c),
    ];
    let separate: [Form; 4] =
        [|a, b, c| a * b + c, |a, b, c| c + a * b, |a, b, c| a * b - c, |a, b, c| c - a * b];
    on_each_target(|device| {
        let [a, b, c] = [1, 2, 3].map(|seed| Tensor::<f32>::randn(device, [100], seed).unwrap());
        let inputs = [a.to_vec()?, b.to_vec()?, c.to_vec()?];
        let row = |form: Form| {
            let [a, b, c] = &inputs;
            (0..100).map(move |at| form(a[at], b[at], c[at]))
        };
        let expected =
            [separate, fused].map(|forms| Vec::from_iter(forms.into_iter().flat_map(row)));
        assert_ne!(expected[0], expected[1]);
        for contracts in [false, true] {
            let mut out = Tensor::empty(device, [4, 100])?;
            forms(&a, &b, &c, contracts, &mut out)?;
            assert_eq!(out.to_vec()?, expected[usize::from(contracts)]);
        }
        Ok(())
    });
}

#[test]
fn contraction_is_for_a_whole_kernel() -> Result<()> {
    #[kernel]
    fn late(x: &mut Tensor<f32>) {
        apply(x.tile(4), |x| {
            allow_fma_contraction();
            x.store(1.0);
        });
    }
    let mut x = Tensor::zeros(&hardware(), [4])?;
    assert_refused(late(&mut x), ErrorKind::Kernel, &["before its first `apply`"]);
    Ok(())
}

#[kernel]
fn fp8_product(
    #[shape(m, k)] a: &Tensor<F8E4M3>,
    #[shape(k, n)] b: &Tensor<F8E4M3>,
    #[constexpr] is_fast: bool,
    #[shape(m, n)] c: &mut Tensor<f32>,
) {
    let c = c.tile((64, 64));
    let a = arrange::along(a.tile((64, 64)), 1).expand((.., c.size(1)));
    let b = arrange::along(b.tile((64, 64)), 0).expand((c.size(0), ..));
    apply((a, b, c), |a, b, c| {
        let multiply = if is_fast { dot_fast_fp8 } else { dot };
        let mut accumulator = zeros::<f32>(c.shape());
        for i in 0..a.size(0) {
            accumulator += multiply(a.at(i).load(), b.at(i).load());
        }
        c.store(accumulator);
    });
}

#[test]
fn a_fast_fp8_product_is_exact_for_small_integers() {
    let [m, n, k] = [70, 80, 144];
    on_devices(&["sm_70", "sm_80", "sm_89", "sm_90a"], |device| {
        let a = digits::<F8E4M3>(device, &[m, k], 1)?;
        let b = digits::<F8E4M3>(device, &[n, k], 2)?.transpose(0, 1)?;
        let mut c = Tensor::empty(device, [m, n])?;
        fp8_product(&a, &b, true, &mut c)?;
        assert_same(&c, multiplied(&values(&a)?, &values(&b)?, [m, n, k]));
        Ok(())
    });
}

#[test]
fn only_a_fast_fp8_product_accumulates_in_the_tensor_cores() -> Result<()> {
    let device = Device::offline("sm_90a")?;
    let a = Tensor::empty(&device, [256, 1024])?;
    let mut c = Tensor::empty(&device, [256, 256])?;
    for is_fast in [false, true] {
        let call = Fp8Product::call(&a, &a.transpose(0, 1)?, is_fast, &mut c)
            .pin(&Config::new().with("warps", 4).with("splits", 1))
            .ptx("sm_90a")?;
        assert!(call.contains("wgmma.mma_async"));
        assert_eq!(call.contains("add.rn.f32"), !is_fast);
    }
    Ok(())
}
