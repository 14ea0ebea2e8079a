//! Seeded random graphs against the plain evaluator, and their gradients against its finite differences.

use ninetooth::fusion::{self, Fusion, Symbolic};
use ninetooth::{AnyTensor, Device, Result, Tensor, ops};
use ninetooth_runtime::simulated_device;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::reference::*;
use crate::support::*;

const MOST_ELEMENTS: usize = 1500;

#[derive(Clone, Debug)]
struct Program {
    steps: Vec<Step>,
    outputs: Vec<usize>,
}

fn random_array(shape: Vec<usize>, random: &mut SmallRng) -> Array {
    Array {
        values: (0..shape.iter().product()).map(|_| random.random_range(-1.5..1.5)).collect(),
        shape,
    }
}

fn random_step(values: &[Array], random: &mut SmallRng) -> Option<Step> {
    // Recent values are likelier, so that graphs are deep.
    let mut pick = || {
        values.len()
            - 1
            - random.random_range(0..values.len()).min(random.random_range(0..values.len()))
    };
    let [x, y, z] = [pick(), pick(), pick()];
    let shape = &values[x].shape;
    let mut axes = Vec::from_iter(0..shape.len());
    axes.shuffle(random);
    let axis = axes.first().copied();
    Some(match random.random_range(0..22) {
        0..3 => Step::Unary(UNARY.choose(random)?, x),
        3..9 => Step::Binary(BINARY.choose(random)?, x, y),
        9 => Step::Scale(x, random.random_range(-1.0..1.0)),
        10 => Step::Select(x, y, z),
        11..15 => {
            axes.truncate(random.random_range(1..=2));
            Step::Reduce(REDUCTIONS.choose(random)?, x, axes)
        }
        15 => {
            let mut sizes = shape.clone();
            sizes.shuffle(random);
            match (random.random_range(0..3), sizes.pop()) {
                (0, Some(size)) if !sizes.is_empty() => sizes[0] *= size,
                (1, Some(size)) if size % 3 == 0 => sizes.extend([3, size / 3]),
                (_, size) => sizes.extend(size.into_iter().chain([1])),
            }
            Step::Reshape(x, sizes)
        }
        16 => Step::Permute(x, axes),
        17 => {
            let start = random.random_range(0..shape[axis?]);
            Step::Slice(x, axis?, start..random.random_range(start + 1..=shape[axis?]))
        }
        18 => Step::Pad(x, axis?, [0; 2].map(|_| random.random_range(0..3)), 0.25),
        19 => Step::Concat(x, y, axis?),
        20 => Step::Take(x, axis?, random.random_range(1..6)),
        _ => Step::Matmul(x, y),
    })
}

fn generate(random: &mut SmallRng) -> (Vec<Array>, Program) {
    let sizes = [0; 3].map(|_| *[1, 2, 3, 5, 6, 8, 9, 17, 33, 70].choose(random).unwrap());
    let whole = &sizes[random.random_range(0..2)
        + usize::from(sizes.iter().product::<usize>() > MOST_ELEMENTS)..];
    let mut values = vec![random_array(whole.to_vec(), random)];
    for _ in 0..random.random_range(0..3) {
        let own = whole[random.random_range(0..=whole.len())..].iter();
        let mut shape: Vec<_> =
            own.map(|&size| if random.random_ratio(1, 5) { 1 } else { size }).collect();
        if random.random_ratio(1, 3) {
            shape = vec![whole[whole.len() - 1], *sizes.choose(random).unwrap()];
        }
        values.push(random_array(shape, random));
    }
    let (inputs, mut steps) = (values.clone(), Vec::new());
    let length = random.random_range(1..25);
    while steps.len() < length {
        let Some(step) = random_step(&values, random) else { continue };
        let is_tame = |result: &Array| {
            result.values.len() <= 4 * MOST_ELEMENTS
                && result.shape.len() < 6
                && result.values.iter().all(|value| value.abs() < 50.0)
        };
        // Rounding must not decide a choice.
        let is_close = matches!(step, Step::Select(x, ..) if values[x].values.iter().any(|value| (value - THRESHOLD).abs() < 1e-3));
        if let Some(result) = evaluate(&step, &values).filter(|result| is_tame(result) && !is_close)
        {
            values.push(result);
            steps.push(step);
        }
    }
    let others = (0..random.random_range(0..4)).map(|_| random.random_range(0..values.len()));
    (inputs, Program { steps, outputs: [values.len() - 1].into_iter().chain(others).collect() })
}

impl Program {
    fn evaluate(&self, inputs: &[Array]) -> Vec<Array> {
        let mut values = inputs.to_vec();
        self.steps.iter().for_each(|step| values.push(evaluate(step, &values).unwrap()));
        self.outputs.iter().map(|&output| values[output].clone()).collect()
    }

    fn trace(&self, inputs: &[Symbolic]) -> Vec<Symbolic> {
        let mut values = inputs.to_vec();
        self.steps.iter().for_each(|step| values.push(traced(step, &values)));
        self.outputs.iter().map(|&output| values[output]).collect()
    }
}

fn traced(step: &Step, values: &[Symbolic]) -> Symbolic {
    let dims = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| axis as isize));
    match *step {
        Step::Unary(name, x) => match (name, values[x]) {
            ("neg", x) => -x,
            ("abs", x) => x.abs(),
            ("tanh", x) => x.tanh(),
            ("sin", x) => x.sin(),
            ("cos", x) => x.cos(),
            ("sigmoid", x) => x.sigmoid(),
            ("erf", x) => x.erf(),
            ("gauss", x) => (-x * x).exp(),
            ("log", x) => (x * x + 0.5).log(),
            (_, x) => (x * x + 0.5).rsqrt(),
        },
        Step::Binary(name, a, b) => match (name, values[a], values[b]) {
            ("add", a, b) => a + b,
            ("sub", a, b) => a - b,
            ("mul", a, b) => a * b,
            ("div", a, b) => a / (b * b + 1),
            ("min", a, b) => a.min(b),
            ("max", a, b) => a.max(b),
            (_, a, b) => (a.sin() + 2).pow(b.cos()),
        },
        Step::Scale(x, factor) => factor * values[x],
        Step::Select(condition, a, b) => {
            fusion::select(values[condition].lt(THRESHOLD), values[a], values[b])
        }
        Step::Reduce("sum", x, ref axes) => values[x].sum(dims(axes)),
        Step::Reduce("mean", x, ref axes) => values[x].mean(dims(axes)),
        Step::Reduce("max", x, ref axes) => values[x].amax(dims(axes)),
        Step::Reduce(_, x, ref axes) => values[x].amin(dims(axes)),
        Step::Reshape(x, ref shape) => values[x].reshape(shape.clone()),
        Step::Permute(x, ref axes) => values[x].permute(dims(axes)),
        Step::Slice(x, axis, ref range) => values[x].slice(axis as isize, range.clone()),
        Step::Pad(x, axis, [before, after], fill) => {
            values[x].pad(axis as isize, before, after, fill)
        }
        Step::Concat(a, b, axis) => fusion::concat(&[values[a], values[b]], axis as isize),
        Step::Take(x, axis, count) => values[x].take(axis as isize, fusion::arange(count) * 2 - 1),
        Step::Matmul(a, b) => values[a].matmul(values[b]),
    }
}

/// With its dimensions in any order in memory, and perhaps with gaps.
fn strided(device: &Device, array: &Array, random: &mut SmallRng) -> Result<AnyTensor> {
    let mut order = Vec::from_iter((0..array.shape.len()).rev());
    if random.random() {
        order.shuffle(random);
    }
    let (mut strides, mut span) = (vec![0; order.len()], 1);
    for axis in order {
        strides[axis] = span;
        span *= array.shape[axis] + usize::from(random.random_ratio(1, 4));
    }
    let mut x = filled::<f64>(device, &[span], f64::NAN)?.as_strided(&array.shape, strides, 0)?;
    ops::copy(&Tensor::from_slice(device, &array.shape, &array.values)?, &mut x)?;
    Ok(x.into())
}

fn inner_products(a: &[Array], b: &[Array]) -> f64 {
    a.iter().zip(b).map(|(a, b)| inner_product(&a.values, &b.values)).sum()
}

/// Whether the gradients could be judged, which at a kink they cannot.
fn check(device: &Device, seed: u64) -> Result<bool> {
    let random = &mut generator(seed);
    let (inputs, program) = generate(random);
    println!(
        "seed {seed}: {:?} {program:?}",
        Vec::from_iter(inputs.iter().map(|input| &input.shape))
    );
    let expected = program.evaluate(&inputs);
    let seeds: Vec<_> =
        expected.iter().map(|output| random_array(output.shape.clone(), random)).collect();
    let tensors = inputs
        .iter()
        .chain(&seeds)
        .map(|array| strided(device, array, random))
        .collect::<Result<Vec<_>>>()?;
    let count = inputs.len();

    let own = program.clone();
    let fusion = Fusion::variadic("random", move |inputs| own.trace(inputs));
    let gradients = if seed.is_multiple_of(2) {
        fusion.vjp_of(&vec![true; count]).call_variadic(&tensors)?
    } else {
        let [forward, backward] = fusion.passes(&vec![true; count]);
        let results = forward.call_variadic(&tensors[..count])?;
        backward.call_variadic(tensors.iter().chain(&results[expected.len()..]))?
    };
    let gradient = |tensor: &AnyTensor| {
        Ok(Array { shape: tensor.shape().to_vec(), values: tensor.get::<f64>()?.to_vec()? })
    };
    let gradients = gradients.iter().map(gradient).collect::<Result<Vec<_>>>()?;

    // An output that has the shape of an input may replace it.
    let mut free = Vec::from_iter(&tensors[..count]);
    let mut place =
        |expected: &Array| match free.iter().position(|input| input.shape() == expected.shape) {
            Some(input) if random.random() => Ok(free.swap_remove(input).clone()),
            _ => strided(device, &random_array(expected.shape.clone(), random), random),
        };
    let mut outputs = expected.iter().map(&mut place).collect::<Result<Vec<_>>>()?;
    fusion.fill(&tensors[..count], &mut outputs)?;
    for (output, expected) in outputs.iter().zip(&expected) {
        assert_within(&output.get::<f64>()?.to_vec()?, &expected.values, (1e-9, 1e-9));
    }

    let direction: Vec<_> =
        inputs.iter().map(|input| random_array(input.shape.clone(), random)).collect();
    let loss = |distance: f64| {
        let mut moved = inputs.clone();
        for (moved, direction) in moved.iter_mut().zip(&direction) {
            moved
                .values
                .iter_mut()
                .zip(&direction.values)
                .for_each(|(value, step)| *value += distance * step);
        }
        inner_products(&program.evaluate(&moved), &seeds)
    };
    let [left, right] = [-1e-7, 1e-7].map(|distance| (loss(distance) - loss(0.0)) / distance);
    let is_smooth = (left - right).abs() < 1e-3 * (1.0 + left.abs());
    if is_smooth {
        assert_within(
            &[inner_products(&gradients, &direction)],
            &[(left + right) / 2.0],
            (1e-3, 1e-3),
        );
    }
    Ok(is_smooth)
}

fn check_many(device: &Device, count: usize) -> Result<()> {
    let first = std::env::var("NINETOOTH_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let judged = (first..)
        .take(count)
        .map(|seed| check(device, seed).map(usize::from))
        .sum::<Result<usize>>()?;
    println!("{judged} of {count} gradients were judged");
    assert!(judged + 1 + count / 20 >= count);
    Ok(())
}

#[test]
fn graphs_and_their_gradients_agree_with_the_plain_evaluator() -> Result<()> {
    check_many(&hardware(), cases(150))
}

#[test]
fn so_do_they_on_the_simulator() -> Result<()> {
    let device = simulated_device("sm_90a")?;
    check_many(&device, cases(150) / 10)?;
    device.take_ptx().iter().for_each(|module| assemble(module, "sm_90a"));
    Ok(())
}
