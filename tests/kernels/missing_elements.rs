//! Missing elements stay missing, whatever the config and however the kernel is written.

use ninetooth::control::{for_each, range};
use ninetooth::prelude::*;
use ninetooth::{Kernel, Result};

use crate::support::*;

/// What a missing element of a result is read as.
const MISSING: i32 = -99;

type Body = fn(Tile<i32>) -> Tile<i32>;

/// Applies `body` to the rows `[1, 2, 3, 4]` and `[5, -6, 7, -8]`, in a tile of 4 by 4, and gives
/// all elements.
#[track_caller]
fn check(body: Body, expected: &[i32]) {
    let kernel = Kernel::new("body", move |x: View<i32>, out: ViewMut<i32>| {
        apply(out.tile(..), |out| {
            let elements = body(x.tile((4, 4)).at((0, 0)).load());
            out.store(elements.or(MISSING).reshape(..));
        });
    });
    on_each_device(|device| {
        let x = Tensor::from_slice(device, [2, 4], &[1, 2, 3, 4, 5, -6, 7, -8])?;
        let mut out = Tensor::empty(device, [expected.len()])?;
        kernel.call((&x, &mut out)).launch()?;
        assert_eq!(out.to_vec()?, expected);
        Ok(())
    });
}

/// The sums of the two rows, and then of the two that are missing.
fn rows(first: i32, second: i32) -> [i32; 4] {
    [first, second, MISSING, MISSING]
}

#[test]
fn scatters_and_atomics_leave_out_the_elements_that_pad_an_extent() {
    #[kernel]
    fn histogram(x: &Tensor<i32>, bins: &mut Tensor<i32>) {
        apply(x.tile(..), |x| {
            bins.at(x.load()).atomic_add(1);
        });
    }

    #[kernel]
    fn corner(out: &mut Tensor<i32>) {
        apply(out.tile((.., ..)), |out| out.at((arange(9).unsqueeze(1), arange(11))).store(7));
    }

    on_each_device(|device| {
        for length in [0, 9, 100, 1000] {
            let mut bins = vector(device, &[0, 0])?;
            histogram(&filled(device, &[length], 1.0)?, &mut bins)?;
            assert_eq!(bins.to_vec()?, [0, length as i32]);
        }
        let mut out = Tensor::zeros(device, [12, 12])?;
        corner(&mut out)?;
        assert_same(&out, (0..144).map(|at| if at / 12 < 9 && at % 12 < 11 { 7.0 } else { 0.0 }));
        Ok(())
    });
}

#[test]
fn missing_rows_outlast_reshapes() {
    check(|x| x.reshape((4, 2, 2)).sum(2).sum(1), &rows(10, -2));
    check(|x| x.reshape((4, .., 2)).split().1.sum(1), &rows(6, -14));
    check(|x| x.reshape((8, 2)).sum(1).count(0), &[4]);
    check(|x| (x.reshape(16) + 1).reshape((4, 4)).sum(1), &rows(14, 2));
    check(|x| x.transpose().reshape((2, 2, 4)).sum(0).sum(1), &rows(10, -2));
    check(|x| x.join(x.flip(1)).sum(2).sum(1), &rows(20, -4));
    // These lines cross rows, so the edge ends in them.
    check(|x| x.reshape((2, 8)).sum(1), &[8, 0]);
}

#[test]
fn missing_rows_outlast_choices_takes_and_sorts() {
    check(|x| select(x.lt(0), 0, x).sum(1), &rows(10, 12));
    check(|x| select(arange(4).lt(2), x, x.flip(1)).sum(1), &rows(6, -2));
    check(|x| x.keep(x.gt(0)).or(x * 2).sum(1), &rows(10, -16));
    check(|x| full::<i32>((4, 4), 1).take(1, x.abs() % 4).sum(1), &rows(4, 4));
    check(|x| x.sort(0).sum(1), &rows(-10, 18));
}

/// The edge of the counters implies the row's condition of the operand, but not that of its column.
#[test]
fn what_an_atomic_gives_has_the_conditions_of_its_operand() {
    #[kernel]
    fn count(
        #[shape(m, n)] x: &Tensor<i32>,
        #[shape(m, n)] counters: &mut Tensor<i32>,
        #[shape(1)] out: &mut Tensor<i32>,
    ) {
        apply(out.tile(1), |out| {
            let operand = full(2, 3).max(x.tile((8, 2)).at((0, 0)).at((5, 1)).load());
            let pairs = counters.tile((8, 2)).at((0, 0)).flatten(..).tile(2);
            out.store(pairs.at(7).atomic_max(operand).count(0).or(MISSING));
        });
    }
    on_each_device(|device| {
        for (rows, expected) in [(3, MISSING), (7, 0), (8, 2)] {
            let (mut counters, mut out) =
                (Tensor::zeros(device, [rows, 5])?, vector(device, &[0])?);
            count(&Tensor::zeros(device, [rows, 5])?, &mut counters, &mut out)?;
            assert_eq!(out.to_vec()?, [expected], "{rows} rows");
        }
        Ok(())
    });
}

#[test]
fn a_row_that_is_missing_on_both_sides_stays_so_through_several_choices() {
    #[kernel]
    fn choose(x: &Tensor<i32>, out: &mut Tensor<i32>) {
        apply((x.tile((.., 1)), out.tile((1, 1))), |x, out| {
            let absent = x.flatten(..).limit(0, program_id(0)).tile(16).at(0).load().sum(0);
            let once = select(absent > full(1, 3), scalar(5), absent);
            out.store(select(absent == full(1, 3), once, absent).sum(0).or(MISSING));
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::zeros(device, [1, 1])?;
        choose(&Tensor::zeros(device, [13, 1])?, &mut out)?;
        assert_eq!(out.to_vec()?, [MISSING]);
        Ok(())
    });
}

/// A size of 1 from `arange` is not stretched, so the `keep` involves it, and the sum consumes that.
#[test]
fn either_side_of_a_branch_can_make_a_size_of_one_a_real_dimension() {
    #[kernel]
    fn branch(#[shape(1)] x: &Tensor<i64>, out: &mut Tensor<i64>) {
        apply((x.tile(1), out.tile(1)), |x, out| {
            let chosen = if x.load() < 0 { full(1, 3) } else { arange(1) };
            out.store((arange(1) + scalar(7).keep(chosen > 4)).sum(0).or(-1));
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::zeros(device, [1])?;
        branch(&vector(device, &[0])?, &mut out)?;
        assert_eq!(out.to_vec()?, [0]);
        Ok(())
    });
}

#[test]
fn a_sorted_line_whose_indices_are_all_out_of_range_counts_as_empty() {
    fn count(x: Tile<i32>) -> Tile<i32> {
        x.or(0).argsort(1).take(0, x.or(0).sum(0) + 100).count(0)
    }
    check(count, &[0; 4]);
}

#[test]
fn a_loop_replaces_what_was_taken_from_out_of_range() {
    #[kernel]
    fn replace(x: &Tensor<i32>, out: &mut Tensor<i32>) {
        apply((x.tile((2, 4)), out.tile((2, 4))), |x, out| {
            let mut carried = x.load().take(0, full::<i32>((2, 4), 3));
            for i in 0..out.source_shape().elements() {
                carried = full((2, 4), 7).keep(i.to::<i32>() == 0);
            }
            out.store(carried);
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::zeros(device, [1, 4])?;
        replace(&Tensor::zeros(device, [1, 4])?, &mut out)?;
        assert_eq!(out.to_vec()?, [7; 4]);
        Ok(())
    });
}

#[test]
fn the_old_values_of_an_atomic_keep_their_missing_rows_through_a_join() {
    #[kernel]
    fn twice(
        #[shape(m, n)] x: &Tensor<i32>,
        #[shape(m, n)] y: &mut Tensor<i32>,
        out: &mut Tensor<i32>,
    ) {
        apply((x.tile((2, 2)), y.tile((2, 2)), out.tile((2, 2))), |x, y, out| {
            let old = y.atomic_min(x.load());
            out.store(old.join(old).sum(2).squeeze(2).or(MISSING));
        });
    }
    on_each_device(|device| {
        let (mut y, mut out) = (filled(device, &[1, 2], 3.0)?, Tensor::zeros(device, [2, 2])?);
        twice(&Tensor::zeros(device, [1, 2])?, &mut y, &mut out)?;
        assert_eq!(out.to_vec()?, [6, 6, MISSING, MISSING]);
        Ok(())
    });
}

#[test]
fn a_gather_has_the_missing_rows_of_its_indices() {
    #[kernel]
    fn bags(ids: &Tensor<i32>, table: &Tensor<i32>, counts: &mut Tensor<i32>) {
        apply(ids.tile((block_size_in("rows", 1..=16), ..)), |ids| {
            counts.at(table.at(ids.load()).load().sum(1)).atomic_add(1);
        });
    }
    on_each_device(|device| {
        let ids = Tensor::from_slice(device, [3, 2], &[0, 1, 1, 1, 9, 9])?;
        for rows in [1, 16] {
            let (table, mut counts) = (vector(device, &[0, 1])?, Tensor::zeros(device, [3])?);
            Bags::call(&ids, &table, &mut counts)
                .pin(&Config::new().with("rows", rows))
                .launch()?;
            assert_eq!(counts.to_vec()?, [1, 1, 1]);
        }
        Ok(())
    });
}

#[test]
fn a_constant_size_of_one_is_reduced_as_any_other() {
    fn column(device: &Device, is_constant: bool) -> Result<Vec<i32>> {
        let kernel = Kernel::new("column", move |x: View<i32>, out: ViewMut<i32>| {
            let x = if is_constant { x.tile((4, 1)) } else { x.tile((4, ..)) };
            apply((x, out.tile((4, 3))), |x, out| {
                let x = x.load();
                let positive = x.keep(x.gt(0));
                out.at((arange(4).unsqueeze(1), 0)).store(positive.argmax(1));
                out.at((arange(4).unsqueeze(1), 1)).store(positive.count(1) + 10);
                out.at((arange(4).unsqueeze(1), 2)).store(x.keep(x.sum(1).gt(0)).count(1));
            });
        });
        let mut out = filled(device, &[4, 3], MISSING.into())?;
        kernel.call((&Tensor::from_slice(device, [2, 1], &[3, -3])?, &mut out)).launch()?;
        out.to_vec()
    }
    on_each_device(|device| {
        let expected = [&[0, 11, 1, -1, 10][..], &[MISSING; 7]].concat();
        assert_eq!(column(device, true)?, expected);
        assert_eq!(column(device, false)?, expected);
        Ok(())
    });
}

#[test]
fn logic_needs_only_the_side_that_decides() {
    #[kernel]
    fn runs(#[shape(n)] x: &Tensor<i32>, #[shape(4, n)] out: &mut Tensor<i32>) {
        apply(out.tile((4, ..)), |out| {
            let i = arange(n);
            let [before, current, after] = [-1, 0, 1].map(|step| x.at(i + step).load());
            out.at((0, i)).store(i == 0 || before != current);
            out.at((1, i)).store(!(i > 0 && before == current));
            out.at((2, i)).store(after != current || i == n - 1);
            out.at((3, i)).store(i < 0 || before != current);
        });
    }
    on_each_device(|device| {
        let mut out = filled(device, &[4, 4], 9.0)?;
        runs(&vector(device, &[4, 4, 7, 7])?, &mut out)?;
        assert_eq!(
            out.to_vec()?,
            [[1, 0, 1, 0], [1, 0, 1, 0], [0, 1, 0, 1], [9, 0, 1, 0]].concat()
        );
        Ok(())
    });
}

#[test]
fn a_loop_keeps_the_missing_elements_of_its_unrolled_body() {
    type Step = fn(Tile<i32>, Sym, Tile<i32>) -> Tile<i32>;
    let steps: [Step; 6] = [
        |x, i, id| select(arange(4).eq(i), x.amax(1), id),
        |x, _, sum| (sum + x).flip(0),
        |x, _, sum| sum.or(1) + x.or(0),
        |x, _, sum| sum.count(0) + x,
        |x, i, sum| select(i.to::<i64>().eq(1), sum + x, sum),
        |x, i, sum| sum + (x * i).sort(0),
    ];
    let run = |device: &Device, step: Step, starts_ragged: bool, unrolls: bool| {
        let kernel = Kernel::new("loop", move |x: View<i32>, out: ViewMut<i32>| {
            apply(out.tile((4, 4)), |out| {
                let x = x.tile((4, 4)).at((0, 0)).load();
                let first = if starts_ragged { x.transpose() } else { zeros((4, 4)) };
                let last = match unrolls {
                    true => {
                        (0..3).fold(first, |tile, i| step(x, ninetooth::traits::Size::sym(i), tile))
                    }
                    false => for_each(range(0, 3), first, |i, tile| step(x, i, tile)),
                };
                out.store(last.or(MISSING));
            });
        });
        let mut out = Tensor::empty(device, [4, 4])?;
        kernel.call((&digits::<i32>(device, &[3, 4], 1)?, &mut out)).launch()?;
        out.to_vec()
    };
    on_each_device(|device| {
        for (number, step) in steps.into_iter().enumerate() {
            for ragged in [false, true] {
                let [looped, unrolled] =
                    [false, true].map(|unrolls| run(device, step, ragged, unrolls));
                assert_eq!(looped?, unrolled?, "step {number}, ragged: {ragged}");
            }
        }
        Ok(())
    });
}

#[test]
fn the_place_of_an_invariant_load_does_not_matter() {
    #[kernel]
    fn accumulate(
        x: &Tensor<i32>,
        iterations: usize,
        #[constexpr] place: i32,
        out: &mut Tensor<i32>,
    ) {
        apply((x.tile(..), out.tile(..)), |x, out| {
            let (before, mut sum) = (x.load(), full(x.shape(), 5));
            #[allow(
                unused_mut,
                reason = "a loop carries a `mut` variable, even if it never changes"
            )]
            let mut carried = before;
            for _ in 0..iterations {
                let v = [before, x.load(), carried][place as usize];
                sum += v.keep(v * 2 > v.sum(0));
            }
            out.store(sum.or(MISSING));
        });
    }
    on_each_device(|device| {
        for (place, iterations) in (0..3).flat_map(|place| [(place, 0), (place, 2)]) {
            let mut out = Tensor::empty(device, [2])?;
            accumulate(&vector(device, &[1, 2])?, iterations, place, &mut out)?;
            assert_eq!(out.to_vec()?, [MISSING, 5 + 2 * iterations as i32], "place {place}");
        }
        Ok(())
    });
}

#[test]
fn a_while_tests_the_elements_that_its_next_iteration_has() {
    #[kernel]
    fn fill_up(x: &Tensor<i32>, out: &mut Tensor<i32>) {
        apply((x.tile(..), out.tile(..)), |x, out| {
            let (mut x, mut iterations) = (x.load(), scalar(0));
            while x.sum(0) < 8 && iterations < 20 {
                x = (x + 1).keep(x < 4);
                iterations += 1;
            }
            out.store(iterations);
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::empty(device, [1])?;
        fill_up(&vector(device, &[0, 4])?, &mut out)?;
        assert_eq!(out.to_vec()?, [4]);
        Ok(())
    });
}

#[test]
fn only_a_scatter_skips_a_missing_element() {
    #[kernel]
    fn large(x: &Tensor<i32>, offsets: &Tensor<i32>, #[constexpr] way: i32, out: &mut Tensor<i32>) {
        let large = |x: Tile<i32>| x.keep(x.gt(1));
        if way == 0 {
            let views = (x.jagged(0, offsets).tile((1, 4)), out.jagged(0, offsets).tile((1, 4)));
            return apply(views, |x, out| out.store(large(x.load())));
        }
        apply((x.tile(..), out.tile(..)), |x, out| {
            let start = offsets.at(0).load();
            if way == 1 {
                for i in start..2 {
                    out.at(i).store(large(x.at(i).load()));
                }
            } else {
                out.at(start + arange(2).to::<i32>()).store(large(x.load()));
            }
        });
    }
    on_each_device(|device| {
        for (way, expected) in [(0, [0, 2]), (1, [0, 2]), (2, [9, 2])] {
            let mut out = vector(device, &[9, 9])?;
            large(&vector(device, &[1, 2])?, &vector(device, &[0, 2])?, way, &mut out)?;
            assert_eq!(out.to_vec()?, expected);
        }
        Ok(())
    });
}
