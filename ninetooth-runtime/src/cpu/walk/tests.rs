use rand::prelude::*;
use rand::rngs::SmallRng;

use super::*;
use crate::cpu::view::{Form, Shape};

fn coordinates<const RANK: usize>(extents: [usize; RANK]) -> [Expr; RANK] {
    std::array::from_fn(|axis| Expr::index(Var::Element(axis), extents[axis] as i64))
}

/// The element of the named tile at a row-major index.
fn named_element(index: usize) -> i64 {
    (index * 7 % 11) as i64 - 2
}

/// Checks each element against a direct evaluation, and gives the number of pieces. `Var::Value(axis)`
/// names a tile that varies along that axis.
fn check(
    extents: &[usize],
    position: &Expr,
    guards: &[Expr],
    program: i64,
    in_order: bool,
) -> usize {
    let stride = |axis: usize| extents[axis + 1..].iter().product();
    let axes = (0..extents.len()).map(|axis| Axis { extent: extents[axis], stride: stride(axis) });
    let named = |along: usize| {
        let stride = |axis: usize| usize::from(axis == along && extents[axis] > 1);
        Named { slot: 0, strides: (0..extents.len()).map(stride).collect() }
    };
    let mut scalars = Scalars::default();
    let program_register = scalars.add(Formula::Variable(Var::Program(0)));
    let walk =
        Walk::new(axes.collect(), (position, guards), in_order, &mut scalars, &named).unwrap();
    let mut arena = Arena::default();
    let frame = Frame::new(&mut arena, &[8 << 10]);
    for index in 0..1024 {
        memory::set(frame.buffer(0), 8, index as i64, named_element(index) as u64).unwrap();
    }
    frame.set_view(0, crate::cpu::view::View::pitched(frame.buffer(0), 8, 0));
    let context = Context { registers: scalars.registers(&[]), frame };
    context.registers[program_register].set(program);

    let expected = (0..extents.iter().product()).map(|index: usize| {
        let value_of = |var| match var {
            Var::Element(axis) => (index / stride(axis) % extents[axis]) as i64,
            Var::Value(axis) => named_element(index / stride(axis) % extents[axis]),
            _ => program,
        };
        let exists = guards.iter().all(|guard| guard.evaluate(&value_of) >= 0);
        (index as i64, exists.then(|| position.evaluate(&value_of)))
    });
    let elements = extents.iter().product();
    let innermost = extents.iter().rev().find(|&&extent| extent > 1).unwrap_or(&1);
    let shape = Shape::of_tile(elements, *innermost);
    let tile = Slot { index: 0, size: 1, elements, shape, loosest: Form::Owned };
    if let Some(whole) = walk.whole(&context, &tile).unwrap() {
        let at = |index: usize| match whole {
            Whole::Missing => None,
            Whole::Present(Plane { start, down, along }) => {
                let [row, column] = [index / tile.columns(), index % tile.columns()];
                Some(start + row as i64 * down + column as i64 * along)
            }
        };
        let is_right = expected.clone().all(|(index, position)| at(index as usize) == position);
        assert!(is_right, "{position} if {guards:?} on {extents:?}");
    }
    let mut pieces = 0;
    let mut by_pieces = Vec::new();
    let mut by_elements = Vec::new();
    let outcome = walk.for_each_piece(&context, &mut |piece| {
        pieces += 1;
        piece.for_each_element(|index, at| {
            by_pieces.push((index, piece.exists.then_some(at)));
            Ok(())
        })
    });
    outcome.unwrap();
    let outcome = walk.for_each_element(&context, |index, at| {
        by_elements.push((index, at));
        Ok(())
    });
    outcome.unwrap();
    if let Some(indexed) = walk.indexed() {
        let outcome = indexed.for_each_line(&context, |line| {
            let expected = expected.clone().skip(line.first as usize).take(line.count);
            let is_right = line.as_gather().is_none_or(|found| found.eq(expected.map(|it| it.1)));
            assert!(is_right, "{position} if {guards:?} on {extents:?}");
            Ok(())
        });
        outcome.unwrap();
    }
    for mut found in [by_pieces, by_elements] {
        let existing = found.iter().filter(|(_, position)| position.is_some());
        assert!(!in_order || existing.is_sorted(), "{position} if {guards:?} on {extents:?}");
        found.sort_unstable();
        assert!(found.into_iter().eq(expected.clone()), "{position} if {guards:?} on {extents:?}");
    }
    pieces
}

#[test]
fn a_period_is_folded_into_one_piece_between_its_ragged_ends() {
    let [element] = coordinates([1024]);
    let index = Expr::index(Var::Program(0), 3) * 1024 + element;
    let broadcast_row = index.modulo(3);
    let transposed = index.modulo(5) * 1000 + index.floor_div(5);
    for position in [broadcast_row, transposed] {
        assert_eq!([0, 1].map(|program| check(&[1024], &position, &[], program, false)), [2, 3]);
        check(&[1024], &position, &[-&index + 2999], 2, false);
        check(&[1024], &position, &[], 1, true);
    }
}

#[test]
fn rows_that_follow_each_other_are_one_piece_for_each_image() {
    let [element] = coordinates([1024]);
    let index = Expr::index(Var::Program(0), 9) * 1024 + element;
    let [image, row, column] = &index.unravel(&[9, 50, 60].map(Expr::from))[..] else {
        unreachable!()
    };
    let position = (image * 7000 + row * 60 + column).without_remainders();
    assert_eq!([1, 2].map(|program| check(&[1024], &position, &[], program, false)), [1, 2]);
}

#[test]
fn a_strided_matrix_is_one_piece_and_each_edge_adds_one() {
    let [row, column] = coordinates([128, 3]);
    let position = &row + &column * 500;
    let guards = [-row + 99, -column + 1];
    assert_eq!(
        [0, 1, 2].map(|edges| check(&[128, 3], &position, &guards[..edges], 0, false)),
        [1, 2, 3]
    );
}

#[test]
fn windows_over_whole_rows_of_an_image_are_one_piece() {
    let [window, tap] = coordinates([112, 9]);
    let y = window.floor_div(28) * 2 + tap.floor_div(3);
    let x = window.modulo(28) * 2 + tap.modulo(3);
    assert_eq!(check(&[112, 9], &(y * 57 + x), &[], 0, false), 1);
}

#[test]
fn a_gather_reads_only_its_indices_one_by_one() {
    let [row, column] = coordinates([24, 20]);
    for axis in [0, 1] {
        let index = Expr::symbol(Var::Value(axis), -2, 8);
        let position = index.bounded(0, 6) * 100 + (&row * 20 + &column).modulo(7);
        let guards = [index.clone(), -index + 6, -&column + 17, &row * 2 - 5];
        let as_one = guards.iter().fold(Expr::from(99), |least, guard| least.minimum(guard));
        for in_order in [false, true] {
            check(&[24, 20], &position, &guards, 0, in_order);
            check(&[24, 20], &position, std::slice::from_ref(&as_one), 0, in_order);
        }
    }
}

fn random_map(random: &mut SmallRng, extents: &[usize], depth: usize) -> Expr {
    let axis = random.random_range(0..extents.len());
    if depth == 0 {
        return match random.random_range(0..12) {
            0 => Expr::symbol(Var::Value(axis), -2, 8),
            1 | 2 => Expr::index(Var::Program(0), 50),
            3 => random.random_range(-9..40).into(),
            _ => Expr::index(Var::Element(axis), extents[axis] as i64),
        };
    }
    let [a, b] = [(); 2].map(|()| {
        let depth = random.random_range(0..depth);
        random_map(random, extents, depth)
    });
    let constant: i64 = random.random_range(1..9);
    match random.random_range(0..12) {
        0 => a * b,
        1 => a.minimum(b),
        2 => a.maximum(b),
        3 => a.floor_div(b.maximum(1)),
        4 => a.modulo(b.maximum(1)),
        5 | 6 => a.floor_div(constant) * 10 + b,
        7 | 8 => a.modulo(constant) - b,
        9 => a.floor_div(constant) * 100 + a.modulo(constant),
        _ => a * (constant - 3) + b,
    }
}

#[test]
fn random_maps_visit_each_element_once_with_its_position() {
    let shapes: [&[usize]; 8] = [
        &[1],
        &[200],
        &[5, 1, 2],
        &[24, 20],
        &[2, 40, 3],
        &[3, 96],
        &[4, 3, 16],
        &[2, 3, 2, 2, 4, 3],
    ];
    let mut random = SmallRng::seed_from_u64(0);
    for case in 0..1400 {
        let extents = shapes[case % shapes.len()];
        let position = random_map(&mut random, extents, 4);
        let guards: Vec<_> =
            (0..case % 3).map(|_| random_map(&mut random, extents, 3) - 2).collect();
        check(extents, &position, &guards, random.random_range(0..50), case % 5 == 0);
    }
    check(&[], &5.into(), &[], 0, false);
}
