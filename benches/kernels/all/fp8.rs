//! A GEMM on fp8 with DeepGEMM's scales: one for each 1x128 of `a`, and for each 128x128 of `b`.

use ninetooth::Result;
use ninetooth::prelude::*;

use super::harness::{Bench, part, sample};

#[kernel]
fn blockwise(
    #[shape(m, k)] a: &Tensor<F8E4M3>,
    #[shape(n, k)] b: &Tensor<F8E4M3>,
    #[shape(m, kb)] sa: &Tensor<f32>,
    #[shape(nb, kb)] sb: &Tensor<f32>,
    #[shape(m, n)] c: &mut Tensor<bf16>,
) {
    let bm = block_size_in("bm", 16..=256);
    let bn = block_size_in("bn", 16..=128);
    let c = c.tile((bm, bn));
    let a = arrange::along(a.tile((bm, 128)), 1).expand(c.shape());
    let sa = arrange::along(sa.tile((bm, 1)), 1).expand(c.shape());
    let b = arrange::along(b.permute((1, 0)).tile((128, bn)), 0).expand(c.shape());
    apply((a, b, sa, c), |a, b, sa, c| {
        let mut sum = zeros::<f32>(c.shape());
        for i in 0..a.size(0) {
            let own = sb.at((program_id(1) * bn / 128, i)).load();
            let (part, scale) = (dot(a.at(i).load(), b.at(i).load()), sa.at(i).load() * own);
            sum = part.fma(scale, sum);
        }
        c.store(sum);
    });
}

pub fn run(bench: &Bench) -> Result<()> {
    product(bench, "fp8_wide", bench.size([70, 256, 384], [4096, 7168, 2048]))?;
    product(bench, "fp8_square", bench.size([136, 128, 256], [4096, 4096, 4096]))
}

fn product(bench: &Bench, name: &str, [m, n, k]: [usize; 3]) -> Result<()> {
    if !bench.wants(name) {
        return Ok(());
    }
    let a = bench.normal::<F8E4M3>(&[m, k], 1, 1.0, 0.0)?;
    let b = bench.normal::<F8E4M3>(&[n, k], 2, 1.0, 0.0)?;
    let sa = bench.normal::<f32>(&[k / 128, m], 3, 0.2, 1.0)?.transpose(0, 1)?;
    let sb = bench.normal::<f32>(&[n / 128, k / 128], 4, 0.2, 1.0)?;
    let pair = |out: &Tensor<bf16>, i: usize| {
        let j = (i * 977 + n - 1) % n;
        let [a, b, sa, sb] =
            [part(&a, &[i])?, part(&b, &[j])?, part(&sa, &[i])?, part(&sb, &[j / 128])?];
        Ok((part(out, &[i, j])?[0], (0..k).map(|d| a[d] * b[d] * sa[d / 128] * sb[d / 128]).sum()))
    };
    bench.run(
        name,
        (&mut bench.zeros(&[m, n])?, 1e-2),
        |driver, out| driver.take(Blockwise::call(&a, &b, &sa, &sb, out)),
        |out| sample(m, 70).map(|i| pair(out, i)).collect(),
    )
}
