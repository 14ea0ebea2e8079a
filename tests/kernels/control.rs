//! Loops, branches, helpers, parameters of every kind, and kernels made from closures.

use ninetooth::arrange::elements;
use ninetooth::control::{for_each, if_else, range, while_loop};
use ninetooth::prelude::*;
use ninetooth::{Closure, Kernel};

use crate::support::*;

fn collatz_steps(mut n: i64) -> f64 {
    let mut steps = 0.0;
    while n != 1 {
        (n, steps) = (if n % 2 == 0 { n / 2 } else { 3 * n + 1 }, steps + 1.0);
    }
    steps
}

#[test]
fn while_and_if_follow_loaded_values() {
    #[kernel]
    fn one_by_one(#[shape(n)] x: &Tensor<i64>, #[shape(n)] out: &mut Tensor<i32>) {
        apply((x, out), |x, out| {
            let (mut n, mut steps) = (x.load(), scalar(0));
            while n != 1 {
                if n % 2 == 0 {
                    n /= 2;
                } else {
                    n = 3 * n + 1;
                }
                steps += 1;
            }
            out.store(steps);
        });
    }

    #[kernel]
    fn element_by_element(#[shape(n)] x: &Tensor<i64>, #[shape(n)] out: &mut Tensor<i32>) {
        apply((x.tile(64), out.tile(64)), |x, out| {
            let (mut n, mut steps) = (x.load(), scalar(0));
            while (n != 1).sum(0) > 0 {
                if n != 1 {
                    n = if n % 2 == 0 { n / 2 } else { 3 * n + 1 };
                    steps += 1;
                }
            }
            out.store(steps);
        });
    }

    on_each_device(|device| {
        for kernel in [one_by_one, element_by_element] {
            let mut out = Tensor::empty(device, [70])?;
            kernel(&tensor(device, &[70], (1..).map(f64::from))?, &mut out)?;
            assert_same(&out, (1..=70).map(collatz_steps));
        }
        Ok(())
    });
}

#[test]
fn ranges_take_loaded_bounds_steps_and_either_direction() {
    fn append(digits: &mut Tile<i64>, digit: Sym) {
        *digits = *digits * 10 + digit;
    }

    #[kernel]
    fn ranges(#[shape(n, 2)] bounds: &Tensor<i32>, #[shape(n, 3)] out: &mut Tensor<i64>) {
        apply((bounds.tile((1, 2)), out.tile((1, 3))), |bounds, out| {
            let (start, end) = (bounds.at((0, 0)).load(), bounds.at((0, 1)).load());
            let (mut up, mut down, mut odd) = (scalar(0), scalar(0), scalar(0));
            for i in start..end {
                append(&mut up, i);
            }
            for i in (start..=end).rev() {
                append(&mut down, i);
            }
            for i in (start..end).step_by(2).rev() {
                append(&mut odd, i);
            }
            for (column, value) in [up, down, odd].into_iter().enumerate() {
                out.at((0, column)).store(value);
            }
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::empty(device, [3, 3])?;
        ranges(&Tensor::from_slice(device, [3, 2], &[1, 6, 4, 4, 5, 2])?, &mut out)?;
        assert_eq!(out.to_vec()?, [12345, 654321, 531, 0, 4, 0, 0, 0, 0]);
        Ok(())
    });
}

#[test]
fn carried_values_swap_and_loops_nest() {
    #[kernel]
    fn fibonacci(outer: usize, #[shape(n)] out: &mut Tensor<i64>) {
        apply(elements(out), |out| {
            let (mut a, mut b) = (scalar(0i64), out.position());
            for i in 0..outer {
                for _ in 0..i {
                    (a, b) = (b, a + b);
                }
            }
            out.store(a);
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::empty(device, [40])?;
        fibonacci(5, &mut out)?;
        assert_same(&out, (0..40).map(|at| f64::from(55 * at)));
        Ok(())
    });
}

#[test]
fn a_branch_writes_only_where_it_is_taken() {
    #[kernel]
    fn sort_out(#[shape(n)] x: &Tensor<i32>, limit: i32, #[shape(n)] out: &mut Tensor<i32>) {
        apply((x.tile(8), out.tile(8)), |x, out| {
            let x = x.load();
            if program_id(0) == 1 {
                out.store(100);
            } else if x > limit && x != 4 || x == 0 {
                out.store(-x);
            }
        });
    }
    on_each_device(|device| {
        let mut out = filled(device, &[18], 7.0)?;
        sort_out(&counting(device, &[18])?, 2, &mut out)?;
        assert_eq!(
            out.to_vec()?,
            [&[0, 7, 7, -3, 7, -5, -6, -7][..], &[100; 8], &[-16, -17]].concat()
        );
        Ok(())
    });
}

#[test]
fn a_scalar_branch_gives_the_chosen_sides_shape_and_conditions() {
    #[kernel]
    fn choose(x: &Tensor<f32>, out: &mut Tensor<f32>) {
        apply(out.tile(4), |out| {
            let chosen = if program_id(0) == 0 {
                let x = x.tile(4).at(0).load();
                x.keep(x != 2.0)
            } else {
                5.0
            };
            out.store(chosen.or(-1.0));
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::empty(device, [8])?;
        choose(&vector(device, &[1.0, 2.0, 3.0])?, &mut out)?;
        assert_same(&out, [1.0, -1.0, 3.0, -1.0, 5.0, 5.0, 5.0, 5.0]);
        Ok(())
    });
}

#[test]
fn equal_sides_take_the_conditions_shape_and_untouched_variables_keep_theirs() {
    #[kernel]
    fn count(x: &Tensor<i32>, out: &mut Tensor<i32>) {
        apply(out.tile(1), |out| {
            let x = x.tile(4).at(0).load().or(0);
            let (mut assigned, mut read) = (scalar(5), scalar(7));
            read += 1;
            if x > 1 {
                let less = if x > 2 { read - 3 } else { scalar(5) };
                assigned = less;
            }
            let given = if x > 1 { scalar(3) ^ 1 } else { scalar(2) };
            out.store(100 * assigned.sum(0) + 10 * given.sum(0) + (read + zeros::<i32>(1)).sum(0));
        });
    }
    on_each_device(|device| {
        let mut out = Tensor::empty(device, [1])?;
        count(&counting(device, &[4])?, &mut out)?;
        assert_eq!(out.to_vec()?, [100 * 20 + 10 * 8 + 8]);
        Ok(())
    });
}

#[test]
fn reductions_in_a_loop_under_a_branch_do_not_race() {
    #[kernel]
    fn churn(#[shape(m, 512)] x: &Tensor<i32>, #[shape(m, 512)] out: &mut Tensor<i32>) {
        apply((x.tile((1, 512)), out.tile((1, 512))), |x, out| {
            let mut x = x.load();
            for _ in 0..100 {
                if x.amax(1) % 3 != 0 {
                    x = (x + (x.amax(1) - x).sum(1)) % 1009;
                }
                x += 1;
            }
            out.store(x);
        });
    }
    on_each_device(|device| {
        let x = digits::<i32>(device, &[2, 512], 5)?;
        let mut expected = x.to_vec()?;
        for row in expected.chunks_mut(512) {
            for _ in 0..100 {
                let top = *row.iter().max().unwrap();
                let sum: i32 = row.iter().map(|x| top - x).sum();
                row.iter_mut()
                    .for_each(|x| *x = if top % 3 != 0 { (*x + sum) % 1009 } else { *x } + 1);
            }
        }
        for warps in [1, 2, 4, 8] {
            let mut out = Tensor::empty(device, [2, 512])?;
            Churn::call(&x, &mut out).pin(&Config::new().with("warps", warps)).launch()?;
            assert_eq!(out.to_vec()?, expected);
        }
        Ok(())
    });
}

#[test]
fn accesses_within_a_program_keep_their_order() {
    #[kernel]
    fn shuffle(#[shape(n, 256)] x: &mut Tensor<i32>) {
        apply(x.tile((1, 256)), |x| {
            for _ in 0..3 {
                x.store(x.slice_by(1, .., -1).load() * 2);
                x.store(x.load() + x.at((0, 0)).load());
            }
        });
    }
    on_each_device(|device| {
        let mut x = counting::<i32>(device, &[1, 256])?;
        let mut expected = x.to_vec()?;
        for _ in 0..3 {
            expected = expected.iter().rev().map(|x| 2 * x + 2 * expected[255]).collect();
        }
        Shuffle::call(&mut x).pin(&Config::new().with("warps", 4)).launch()?;
        assert_eq!(x.to_vec()?, expected);
        Ok(())
    });
}

#[test]
fn plain_rust_runs_while_tracing() {
    #[kernel]
    fn power<const LEAST: usize>(
        #[shape(const n)] x: &mut Tensor<i32>,
        #[constexpr] exponent: usize,
        #[constexpr] negate: bool,
    ) {
        apply(x.tile(n), |x| {
            let (base, mut result, mut done) = (x.load(), full::<i32>((), 1), 0);
            while done < exponent.max(LEAST) {
                (result, done) = (result * base, done + 1);
            }
            let bonus = host! {
                let mut terms = Vec::new();
                for term in 1..10 {
                    if term > 2 {
                        break;
                    }
                    terms.push(term);
                }
                terms.iter().sum::<i32>()
            };
            x.store(if negate && exponent > 1 { -result } else { result } + bonus);
        });
    }
    on_each_device(|device| {
        let run = |kernel: fn(&mut Tensor<i32>, usize, bool) -> ninetooth::Result<()>,
                   exponent,
                   negate| {
            let mut x = vector(device, &[2, 3, 4])?;
            kernel(&mut x, exponent, negate).and(x.to_vec())
        };
        assert_eq!(run(power::<1>, 2, true)?, [-1, -6, -13]);
        assert_eq!(run(power::<1>, 2, false)?, [7, 12, 19]);
        assert_eq!(run(power::<3>, 2, false)?, [11, 30, 67]);
        Ok(())
    });
}

#[test]
fn optional_tensors_and_scalars_of_any_type() {
    #[kernel]
    fn affine<T: Number>(
        #[shape(heads * group)] x: &Tensor<T>,
        heads: usize,
        scale: T,
        enabled: bool,
        #[shape(group)] bias: Option<&Tensor<T>>,
        #[shape(heads, group)] out: &mut Tensor<T>,
        #[shape(heads, group)] copy: Option<&mut Tensor<T>>,
    ) {
        let bias = bias.map(|bias| elements(arrange::broadcast(bias, out.shape())));
        apply((elements(x), bias, elements(out), copy.map(elements)), |x, bias, out, copy| {
            let mut value = if enabled { x.load() * scale } else { x.load() };
            if let Some(bias) = bias {
                value += bias.load();
            }
            out.store(value);
            copy.into_iter().for_each(|copy| copy.store(value));
        });
    }
    on_each_device(|device| {
        let (x, mut out, mut copy) = (
            counting::<i8>(device, &[6])?,
            Tensor::empty(device, [2, 3])?,
            Tensor::empty(device, [2, 3])?,
        );
        affine(&x, 2, -2, true, None, &mut out, None)?;
        assert_eq!(out.to_vec()?, [0, -2, -4, -6, -8, -10]);
        affine(&x, 2, -2, false, Some(&vector(device, &[10, 20, 30])?), &mut out, Some(&mut copy))?;
        assert_eq!(
            (out.to_vec()?, copy.to_vec()?),
            (vec![10, 21, 32, 13, 24, 35], vec![10, 21, 32, 13, 24, 35])
        );
        let mut out = Tensor::empty(device, [1, 2])?;
        affine(&counting(device, &[2])?, 1, f16::from_f32(1.5), true, None, &mut out, None)?;
        assert_same(&out, [0.0, 1.5]);
        Ok(())
    });
}

#[test]
fn closures_with_different_captures_are_different_kernels() {
    let adding = |amount: i32| {
        Kernel::new("adding", move |x: ViewMut<i32>, times: Sym, limit: Tile<i32>| {
            apply(elements(x), |x| {
                let sum = for_each(range(0, times), x.load(), |_, sum| sum + amount);
                let (sum, _) = while_loop(
                    (sum, scalar(0)),
                    |(_, iterations)| iterations.lt(1),
                    |(sum, iterations)| (sum * 2, iterations + 1),
                );
                x.store(if_else(sum.gt(limit), (), |()| ((), limit), |()| ((), sum)).1);
            });
        })
    };

    #[kernel]
    fn finish(x: &mut Tensor<i32>, #[constexpr] epilogue: &Closure<Tile<i32>, Tile<i32>>) {
        apply(elements(x), |x| x.store(epilogue.call(x.load())));
    }

    on_each_device(|device| {
        for amount in [1, 2] {
            let mut x = vector(device, &[0, 1, 50])?;
            adding(amount).call((&mut x, 3, 99)).launch()?;
            finish(&mut x, &Closure::new(move |x: Tile<i32>| x - amount))?;
            assert_eq!(x.to_vec()?, [5 * amount, 2 + 5 * amount, 99 - amount]);
        }
        Ok(())
    });
}
