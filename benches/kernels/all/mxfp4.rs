//! Products with gpt-oss's MXFP4 weights.

use ninetooth::Result;
use ninetooth::prelude::*;

use super::harness::{Bench, inner_product, part, sample};

/// Bytes of two E2M1 codes, `[n, k / 2]`, and E8M0 scales, `[n, k / 32]`, as bf16 `[n, k]`.
fn unpack(bytes: Tile<u8>, scales: Tile<u8>) -> Tile<bf16> {
    let (bytes, n) = (bytes.or(0).to::<u16>(), bytes.size(0));
    let code = |x: Tile<u16>| (((x & 7) << 6) | ((x & 8) << 12)).bitcast::<bf16>();
    let scales = (scales.or(0).to::<u16>() << 7).bitcast::<bf16>().unsqueeze(2);
    (code(bytes).join(code(bytes >> 4)).reshape((n, .., 32)) * 2f64.powi(126) * scales)
        .reshape((n, ..))
}

#[kernel]
fn mxfp4_gemm(
    #[shape(m, 32 * groups)] x: &Tensor<bf16>,
    #[shape(n, 16 * groups)] w: &Tensor<u8>,
    #[shape(n, groups)] scales: &Tensor<u8>,
    #[shape(m, n)] out: &mut Tensor<bf16>,
) {
    let (bm, bn, bg) =
        (block_size_in("bm", 16..=256), block_size_in("bn", 16..=256), block_size_in("bg", 2..=16));
    let (x, w, scales) = (x.tile((bm, 32 * bg)), w.tile((bn, 16 * bg)), scales.tile((bn, bg)));
    apply(out.tile((bm, bn)), |out| {
        let mut sum = zeros::<f32>(());
        for i in 0..x.size(1) {
            let (x, w) = (
                x.at((program_id(0), i)).load(),
                unpack(w.at((program_id(1), i)).load(), scales.at((program_id(1), i)).load()),
            );
            sum += dot(x.or(0.0), w.transpose());
        }
        out.store(sum);
    });
}

#[kernel]
fn mxfp4_gemv(
    #[shape(1, 32 * groups)] x: &Tensor<bf16>,
    #[shape(n, 16 * groups)] w: &Tensor<u8>,
    #[shape(n, groups)] scales: &Tensor<u8>,
    #[shape(1, n)] out: &mut Tensor<bf16>,
) {
    let (bn, bg) = (block_size_in("bn", 1..=32), block_size_in("bg", 16..=256));
    let (x, w, scales) = (x.tile((1, 32 * bg)), w.tile((bn, 16 * bg)), scales.tile((bn, bg)));
    apply(out.index(0, 0).tile(bn), |out| {
        let mut sum = zeros::<f32>(());
        for i in 0..x.size(1) {
            let w = unpack(w.at((program_id(0), i)).load(), scales.at((program_id(0), i)).load());
            sum += (w.to::<f32>() * x.at((0, i)).load().or(0.0).to::<f32>())
                .reshape((bn, bg, 32))
                .sum(2)
                .squeeze(2);
        }
        out.store(sum.sum(1).squeeze(1));
    });
}

pub fn run(bench: &Bench) -> Result<()> {
    if !bench.wants("mxfp4") {
        return Ok(());
    }
    let [n, k] = bench.size([70, 512], [28672, 8192]);
    let w = bench.bytes(&[n, k / 2], 1, 0.0, 256.0)?;
    let scales = bench.bytes(&[n, k / 32], 2, 120.0, 126.0)?;
    let weights = |row: usize| -> Result<Vec<f64>> {
        let bytes = part(&w, &[row])?;
        let scales = part(&scales, &[row])?;
        let weight = |d: usize| {
            let code = bytes[d / 2] as usize >> (d % 2 * 4) & 15;
            let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code & 7];
            (if code > 7 { -size } else { size }) * (scales[d / 32] - 127.0).exp2()
        };
        Ok((0..k).map(weight).collect())
    };
    for (name, m) in
        [("mxfp4_gemv", 1), ("mxfp4_gemm_16", 16), ("mxfp4_gemm_2048", bench.size(70, 2048))]
    {
        let x = bench.normal::<bf16>(&[m, k], 3, 1.0, 0.0)?;
        let pair = |out: &Tensor<bf16>, j: usize| {
            let i = (m - 1 + j) % m;
            Ok((part(out, &[i, j])?[0], inner_product(&part(&x, &[i])?, &weights(j)?)))
        };
        bench.run(
            name,
            (&mut bench.zeros(&[m, n])?, 1e-2),
            |driver, out| match m {
                1 => driver.take(Mxfp4Gemv::call(&x, &w, &scales, out)),
                _ => driver.take(Mxfp4Gemm::call(&x, &w, &scales, out)),
            },
            |out| sample(n, 70).map(|j| pair(out, j)).collect(),
        )?;
    }
    Ok(())
}
