//! Programs may not store where others read or write.

use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Kernel, Result};

use crate::support::*;

/// Runs a body on an 8 by 8 counting matrix.
fn run(device: &Device, body: fn(ViewMut<i32>)) -> Result<Vec<i32>> {
    let mut x = counting(device, &[8, 8])?;
    Kernel::new("body", body).call((&mut x,)).launch()?;
    x.to_vec()
}

#[track_caller]
fn refused(body: fn(ViewMut<i32>), cause: &str) {
    let error =
        assert_refused(run(&hardware(), body), ErrorKind::Kernel, &["collide", cause, "atomic"]);
    assert_eq!(error.location().unwrap().file(), file!());
}

#[test]
fn views_that_may_collide_are_refused() {
    refused(|x| apply(x.tile((1, ..)).expand((.., 2)), |x| x.store(1)), "expanded");
    refused(|x| apply(x.windows(Windows::new((2, 2)).steps((1, 2))), |x| x.store(1)), "overlap");
    refused(|x| apply(x.tile((2, 2)), |_| x.at((0, 0)).store(1)), "not an argument");
    refused(|x| apply(x.tile((2, 2)), |own| own.store(x.at((0, 0)).load())), "another view");
    refused(
        |x| {
            apply((x.slice(0, 1..).tile((1, ..)), x.slice(0, ..-1).tile((1, ..))), |a, b| {
                a.store(b.load())
            })
        },
        "another view",
    );
    refused(
        |x| apply((x.tile((2, 2)), x.permute((1, 0)).tile((2, 2))), |a, b| a.store(b.load())),
        "another view",
    );
    refused(
        |x| {
            apply((x.flatten(..).tile(4), x.permute((1, 0)).flatten(..).tile(4)), |a, b| {
                a.store(b.load())
            })
        },
        "another view",
    );
}

#[test]
fn windows_whose_step_is_an_argument_are_checked_at_launch() {
    #[kernel]
    fn spaced(step: usize, x: &mut Tensor<i32>) {
        apply(x.windows(Windows::new(2).steps(step)), |x| x.store(1));
    }
    let mut x = Tensor::zeros(&hardware(), [5]).unwrap();
    assert_refused(spaced(1, &mut x), ErrorKind::Shape, &["collide", "overlap"]);
    spaced(3, &mut x).unwrap();
    assert_eq!(x.to_vec().unwrap(), [1, 1, 0, 1, 1]);
}

#[test]
fn views_that_lie_apart_or_share_a_slab_are_accepted() {
    on_each_device(|device| {
        let first_row = |body| run(device, body).map(|all| all[..8].to_vec());
        let halves = |x: ViewMut<i32>| {
            apply((x.slice(1, ..4).tile((2, 2)), x.slice(1, 4..).tile((2, 2))), |a, b| {
                a.store(b.load())
            })
        };
        assert_eq!(first_row(halves)?, [4, 5, 6, 7, 4, 5, 6, 7]);
        let interleaved = |x: ViewMut<i32>| {
            let [even, odd] =
                [0, 1].map(|start| x.slice(1, ..8).slice_by(1, start.., 2).tile((2, 2)));
            apply((even, odd), |even, odd| even.store(odd.load()));
        };
        assert_eq!(first_row(interleaved)?, [1, 1, 3, 3, 5, 5, 7, 7]);
        let reversed = |x: ViewMut<i32>| {
            apply((x.tile((1, ..)), x.slice_by(1, .., -1).tile((1, ..))), |a, b| a.store(b.load()))
        };
        assert_eq!(first_row(reversed)?, [7, 6, 5, 4, 3, 2, 1, 0]);
        let twice =
            |x: ViewMut<i32>| apply((x.tile((2, 4)), x.tile((2, 4))), |a, b| a.store(b.load() * 2));
        assert_eq!(first_row(twice)?, [0, 2, 4, 6, 8, 10, 12, 14]);
        Ok(())
    });
}
