//! The cases of `tests/data/arrangements.json`, on which NineToothed 0.26 and a NumPy model agree.

#[path = "../../ninetooth-cli/src/arrange/case.rs"]
pub mod case;

use std::sync::Arc;

use ninetooth::control::{for_each, range};
use ninetooth::prelude::*;
use ninetooth::{Kernel, Result};
use serde::Deserialize;

use crate::support::*;
use case::Case;

#[derive(Deserialize)]
struct Expected {
    #[serde(flatten)]
    case: Case,
    levels: Vec<Vec<usize>>,
    offsets: Vec<i64>,
}

fn cases() -> Vec<Expected> {
    let cases: Vec<_> = serde_json::from_str(include_str!("../data/arrangements.json")).unwrap();
    assert_eq!(cases.len(), 120);
    cases
}

#[test]
fn evaluate_as_listed() {
    for Expected { case, levels, offsets } in cases() {
        let evaluation =
            arrange::evaluate(&case.source_shape, |view| case::arrange(&case.steps, view)).unwrap();
        let got: Vec<_> = evaluation
            .offsets
            .iter()
            .map(|offset| offset.map_or(-1, |offset| offset as i64))
            .collect();
        assert_eq!((evaluation.levels, got), (levels, offsets), "{:?}", case.name);
    }
}

/// Cuts a view into levels of these ranks.
fn split(view: ViewMut<f32>, ranks: &[usize]) -> ViewMut<f32> {
    let [rank, _, ..] = *ranks else { return view };
    let sizes: Vec<_> = (0..view.rank()).map(|dim| (dim < rank).then_some(1)).collect();
    let outer = view.tile(sizes).squeeze((rank..view.rank()).collect::<Vec<_>>());
    outer.inner(|inner| split(inner.squeeze((0..rank).collect::<Vec<_>>()), &ranks[1..]))
}

fn copy_levels(x: View<f32>, out: ViewMut<f32>, levels: usize) {
    if levels <= 1 {
        return out.store(x.load().or(-1.0));
    }
    let (x, out) = (x.flatten(..), out.flatten(..));
    for_each(range(0, x.size(0)), (), |index, ()| {
        copy_levels(x.at(index), out.at(index), levels - 1)
    });
}

/// Copies a counting tensor through an arrangement with symbolic sizes, and gives each position's
/// offset, or -1 where it holds padding or does not exist.
pub fn copy_through(device: &Device, case: Arc<Case>, levels: &[Vec<usize>]) -> Result<Vec<i64>> {
    let (x, ranks) = (
        tensor(device, &case.source_shape, (1..).map(f64::from))?,
        levels.iter().map(Vec::len).collect::<Vec<_>>(),
    );
    let kernel = Kernel::new("copy", move |x: View<f32>, out: ViewMut<f32>| {
        apply((case::arrange(&case.steps, x), split(out, &ranks)), |x, out| {
            copy_levels(x, out, ranks.len() - 1)
        });
    });
    let mut out = filled(device, &levels.concat(), 1e6)?;
    kernel.call((&x, &mut out)).launch()?;
    Ok(out.to_vec()?.iter().map(|&value| (value as i64 - 1).max(-1)).collect())
}

#[test]
fn copy_kernels_see_the_listed_offsets() {
    on_each_device(|device| {
        for Expected { case, levels, offsets } in cases() {
            println!("{:?}", case.name);
            assert_eq!(copy_through(device, Arc::new(case), &levels)?, offsets);
        }
        Ok(())
    });
}

#[test]
fn unflatten_splits_a_dimension() {
    let split =
        arrange::evaluate(&[12], |view| view.unflatten(0, (.., 3)).permute((1, 0))).unwrap();
    assert_eq!(split.levels, [[3, 4]]);
    assert_eq!(split.offsets[..5], [0, 3, 6, 9, 1].map(Some));
}

#[test]
fn empty_dimensions_have_no_tiles_unless_taken_whole() {
    let levels = |arrange: fn(ViewMut<f32>) -> ViewMut<f32>| {
        arrange::evaluate(&[0], arrange).unwrap().levels
    };
    assert_eq!(levels(|view| view.tile(4)), [[0], [4]]);
    assert_eq!(levels(|view| view.windows(Windows::new(4).steps(2))), [[0], [4]]);
    assert_eq!(levels(|view| view.tile(..)), [[1], [0]]);
}

#[test]
fn stock_arrangements_multiply_matrices() {
    #[kernel]
    fn product(
        #[shape(m, k)] a: &Tensor<i32>,
        #[shape(k, n)] b: &Tensor<i32>,
        bias: &Tensor<i32>,
        #[shape(m, n)] c: &mut Tensor<i32>,
    ) {
        let (a, b, c) = arrange::matrix_product(a, b, c);
        apply((a, b, arrange::everywhere(bias, c.shape()), c), |a, b, bias, c| {
            let mut sum = bias.load().sum(0);
            for i in 0..a.size(0) {
                sum += (a.at(i).load().unsqueeze(2) * b.at(i).load()).sum(1).squeeze(1);
            }
            c.store(sum);
        });
    }
    on_each_device(|device| {
        for k in [0, 35] {
            let (a, b, mut c) = (
                digits(device, &[19, k], 1)?,
                digits(device, &[k, 21], 2)?,
                Tensor::empty(device, [19, 21])?,
            );
            let small = Config::new().with("bm", 16).with("bn", 16).with("bk", 16);
            Product::call(&a, &b, &vector(device, &[1, 2, 4])?, &mut c).pin(&small).launch()?;
            let (a, b) = (values(&a)?, values(&b)?);
            assert_same(
                &c,
                (0..19 * 21).map(|at| {
                    (0..k).map(|i| a[at / 21 * k + i] * b[i * 21 + at % 21]).sum::<f64>() + 7.0
                }),
            );
        }
        Ok(())
    });
}
