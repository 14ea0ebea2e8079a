//! The plain GEMM of the guide, in the types and shapes where it is hardest to be fast, and `mm` on ragged sizes.

use ninetooth::prelude::*;
use ninetooth::{Result, ops};

use super::harness::{Bench, Driver, inner_product, part, sample};

#[kernel]
fn gemm<T: Float>(
    #[shape(m, k)] a: &Tensor<T>,
    #[shape(k, n)] b: &Tensor<T>,
    #[shape(m, n)] c: &mut Tensor<T>,
) {
    apply(arrange::matrix_product(a, b, c), |a, b, c| {
        let mut sum = zeros::<T::Acc>(c.shape());
        for i in 0..a.size(0) {
            sum += dot(a.at(i).load(), b.at(i).load());
        }
        c.store(sum);
    });
}

#[kernel]
fn gemm_tf32(
    #[shape(m, k)] a: &Tensor<f32>,
    #[shape(k, n)] b: &Tensor<f32>,
    #[shape(m, n)] c: &mut Tensor<f32>,
) {
    apply(arrange::matrix_product(a, b, c), |a, b, c| {
        let mut sum = zeros::<f32>(c.shape());
        for i in 0..a.size(0) {
            sum += dot_tf32(a.at(i).load(), b.at(i).load());
        }
        c.store(sum);
    });
}

pub fn run(bench: &Bench) -> Result<()> {
    let square = bench.size([72, 80, 88], [4096; 3]);
    product::<f64>(bench, "gemm_f64", square, 1e-13, |driver, a, b, c| {
        driver.take(Gemm::call(a, b, c))
    })?;
    product(bench, "gemm_tf32", square, 3e-3, |driver, a, b, c| {
        driver.take(GemmTf32::call(a, b, c))
    })?;
    for [m, n, k] in bench
        .size(vec![[20, 24, 2000]], vec![[64, 64, 65536], [16, 1024, 16384], [256, 256, 16384]])
    {
        let name = format!("gemm_deep_{m}x{n}x{k}");
        product::<bf16>(bench, &name, [m, n, k], 1e-2, |driver, a, b, c| {
            driver.take(Gemm::call(a, b, c))
        })?;
    }
    // Seeded random multiples of 8, which 64 does not divide.
    let ragged: Vec<[usize; 3]> =
        serde_json::from_str(include_str!("../ragged_products.json")).expect("it lists sizes");
    for [m, n, k] in bench.size(Vec::new(), ragged) {
        product::<bf16>(bench, &format!("mm_{m}x{n}x{k}"), [m, n, k], 1e-2, |driver, a, b, c| {
            driver.launch(|| ops::mm(a, b, c))
        })?;
    }
    Ok(())
}

fn product<T: Float>(
    bench: &Bench,
    name: &str,
    [m, n, k]: [usize; 3],
    tolerance: f64,
    launch: impl Fn(Driver<'_>, &Tensor<T>, &Tensor<T>, &mut Tensor<T>) -> Result<()>,
) -> Result<()> {
    if !bench.wants(name) {
        return Ok(());
    }
    let a = bench.normal::<T>(&[m, k], 1, 1.0, 0.0)?;
    let b = bench.normal::<T>(&[k, n], 2, 1.0, 0.0)?;
    let compare = |out: &Tensor<T>| {
        let mut pairs = Vec::new();
        for j in sample(n, 6) {
            let column = part(&b.slice(1, j..j + 1)?, &[])?;
            for i in sample(m, 6) {
                pairs.push((part(out, &[i, j])?[0], inner_product(&part(&a, &[i])?, &column)));
            }
        }
        Ok(pairs)
    };
    bench.run(
        name,
        (&mut bench.zeros(&[m, n])?, tolerance),
        |driver, out| launch(driver, &a, &b, out),
        compare,
    )
}
