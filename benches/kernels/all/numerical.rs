//! Kernels of numerical code and of training: a histogram, sparse products, k-means, gravity and a loss.

use ninetooth::Result;
use ninetooth::prelude::*;

use super::harness::{Bench, Driver, Pairs, part, sample};

#[kernel]
fn histogram(#[shape(n)] x: &Tensor<i32>, #[shape(_)] bins: &mut Tensor<i32>) {
    apply(arrange::elements(x), |x| {
        bins.at(x.load()).atomic_add(1);
    });
}

/// One row for each program.
#[kernel]
fn spmv_jagged(
    #[shape(m + 1)] ptr: &Tensor<i32>,
    #[shape(nnz)] col: &Tensor<i32>,
    #[shape(nnz)] val: &Tensor<f32>,
    #[shape(_)] x: &Tensor<f32>,
    #[shape(m)] y: &mut Tensor<f32>,
) {
    let block = block_size_in("block", 16..=256);
    let rows = |v: View<f32>| arrange::along(v.jagged(0, ptr).tile((1, block)), 1).squeeze(1);
    apply((rows(val), rows(x.lookup(0, col)), y.tile(1)), |val, x, y| {
        let mut sum = zeros::<f32>(());
        for i in 0..val.size(0) {
            sum += val.at(i).load() * x.at(i).load();
        }
        y.store(sum.sum(1).squeeze(1));
    });
}

/// Many rows for each program, by gathers.
#[kernel]
fn spmv(
    #[shape(m + 1)] ptr: &Tensor<i32>,
    #[shape(nnz)] col: &Tensor<i32>,
    #[shape(nnz)] val: &Tensor<f32>,
    #[shape(_)] x: &Tensor<f32>,
    #[shape(m)] y: &mut Tensor<f32>,
) {
    let (rows, lanes) = (block_size_in("rows", 4..=256), block_size_in("lanes", 2..=64));
    apply(
        (ptr.slice(0, ..m).tile(rows), ptr.slice(0, 1..).tile(rows), y.tile(rows)),
        |start, end, y| {
            let (start, end) = (start.load().unsqueeze(1), end.load().unsqueeze(1));
            let mut sum = zeros::<f32>(());
            for i in 0..(end - start).amax(0).squeeze(0).squeeze(0).sym().div_ceil(lanes) {
                let at = start + (arange(lanes) + i * lanes).to::<i32>();
                let at = at.keep(at < end);
                sum += val.at(at).load() * x.at(col.at(at).load()).load();
            }
            y.store(sum.sum(1).squeeze(1));
        },
    );
}

/// The nearest centre of each point.
#[kernel]
fn kmeans<T: Float>(
    #[shape(n, d)] x: &Tensor<T>,
    #[shape(k, d)] c: &Tensor<T>,
    #[shape(n)] label: &mut Tensor<i32>,
) {
    let (bm, bn) = (block_size_in("bm", 16..=256), block_size_in("bn", 16..=256));
    let norms = scratch::<f32>(k);
    apply((c.tile((16, ..)).squeeze(1), norms.tile(16)), |c, out| {
        let c = c.load().to::<f32>();
        out.store((c * c).sum(1).squeeze(1))
    });
    let (c, norms) = (c.tile((bn, ..)).squeeze(1), norms.tile(bn));
    apply((x.tile((bm, ..)).squeeze(1), label.tile(bm)), |x, label| {
        let x = x.load();
        let (mut best, mut which) = (full::<f32>((bm, 1), f32::INFINITY), zeros::<i64>((bm, 1)));
        for j in 0..c.size(0) {
            let distance =
                norms.at(j).load() - 2.0 * dot(x, c.at(j).load().transpose()).to::<f32>();
            let least = distance.amin(1);
            which = select(least < best, distance.argmin(1) + j * bn, which);
            best = best.min(least);
        }
        label.store(which.squeeze(1));
    });
}

#[kernel]
fn nbody(#[shape(4, n)] p: &Tensor<f32>, #[shape(3, n)] acc: &mut Tensor<f32>) {
    let (bi, bj) = (block_size_in("bi", 8..=512), block_size_in("bj", 1..=256));
    let [x, y, z] = [0, 1, 2].map(|c| p.index(0, c).tile(bi));
    let [ax, ay, az] = [0, 1, 2].map(|c| acc.index(0, c).tile(bi));
    let other = [0, 1, 2, 3].map(|c| p.index(0, c).tile(bj));
    apply((x, y, z, ax, ay, az), |x, y, z, ax, ay, az| {
        let [x, y, z] = [x, y, z].map(|v| v.load().unsqueeze(1));
        let (mut sx, mut sy, mut sz) = (zeros::<f32>(()), zeros::<f32>(()), zeros::<f32>(()));
        for j in 0..other[0].size(0) {
            let [ox, oy, oz, mass] = other.map(|v| v.at(j).load());
            let (dx, dy, dz) = (ox - x, oy - y, oz - z);
            let r = (dx * dx + dy * dy + dz * dz + 0.01).rsqrt();
            let s = mass * r * r * r;
            sx += dx * s;
            sy += dy * s;
            sz += dz * s;
        }
        ax.store(sx.sum(1).squeeze(1));
        ay.store(sy.sum(1).squeeze(1));
        az.store(sz.sum(1).squeeze(1));
    });
}

/// The loss of each row, and its gradient. `by_hand` has the spellings of one who knows the compiler.
#[kernel]
fn cross_entropy(
    #[shape(m, n)] logits: &Tensor<bf16>,
    #[shape(m)] targets: &Tensor<i32>,
    #[constexpr] by_hand: bool,
    #[shape(m)] losses: &mut Tensor<f32>,
    #[shape(m, n)] gradient: &mut Tensor<bf16>,
) {
    use arrange::{each_row, rows};
    let exp = |x: Tile<f32>| if by_hand { (x * std::f32::consts::LOG2_E).exp2() } else { x.exp() };
    apply(
        (rows(logits), each_row(targets), each_row(losses), rows(gradient)),
        |x, target, loss, gradient| {
            let (mut top, mut sum) = (full::<f32>((), f32::MIN), zeros::<f32>(()));
            for i in 0..x.size(0) {
                let x = x.at(i).load().to::<f32>();
                let new_top = top.max(x.amax(1));
                sum = sum * exp(top - new_top) + exp(x - new_top).sum(1);
                top = new_top;
            }
            let chosen = logits.at((target.position(), target.load())).load().to::<f32>();
            loss.store(top + sum.log() - chosen);
            for i in 0..x.size(0) {
                let column = x.at(i).coordinate(1);
                let is_target = if by_hand {
                    column.wrap::<i32>() == target.load()
                } else {
                    column == target.load().to::<i64>()
                };
                let weight = exp(x.at(i).load().to::<f32>() - top);
                let probability = if by_hand { weight * sum.recip() } else { weight / sum };
                gradient.at(i).store(probability - is_target.to::<f32>());
            }
        },
    );
}

pub fn run(bench: &Bench) -> Result<()> {
    let cases = [
        ("histogram", count_bytes as fn(&Bench) -> _),
        ("spmv", sparse_products),
        ("kmeans", nearest_centres),
        ("nbody", gravity),
        ("loss", losses),
    ];
    let wanted = cases.into_iter().filter(|(name, _)| bench.wants(&format!("numerical_{name}")));
    wanted.into_iter().try_for_each(|(_, case)| case(bench))
}

fn count_bytes(bench: &Bench) -> Result<()> {
    let bytes = bench.bytes(&[bench.size(3001, 1 << 26)], 1, 0.0, 256.0)?;
    let x = ninetooth::ops::alloc::cast::<u8, i32>(&bytes)?;
    let compare = |bins: &Tensor<i32>| {
        let mut counts = [0.0; 256];
        bytes.to_vec()?.into_iter().for_each(|byte| counts[usize::from(byte)] += 1.0);
        Ok(part(bins, &[])?.into_iter().zip(counts).collect())
    };
    let launch = |driver: Driver<'_>, bins: &mut _| driver.take(Histogram::call(&x, bins));
    bench.run("numerical_histogram", (&mut bench.zeros(&[256])?, 0.0), launch, compare)
}

/// Rows of 0 to 64 entries, in a band.
fn sparse_products(bench: &Bench) -> Result<()> {
    let m = bench.size(50, 1 << 20);
    let length = |row: usize| row * 7919 % 65;
    let mut starts = vec![0];
    (0..m).for_each(|row| starts.push(starts[row] + length(row) as i32));
    let columns =
        (0..m).flat_map(|row| (0..length(row)).map(move |at| ((row + at * 37) % m) as i32));
    let columns: Vec<_> = columns.collect();
    let (ptr, col) = (bench.integers(&starts)?, bench.integers(&columns)?);
    let val = bench.normal::<f32>(&[columns.len()], 1, 1.0, 0.0)?;
    let x = bench.normal::<f32>(&[m], 2, 1.0, 0.0)?;
    let compare = |y: &Tensor<f32>| -> Result<Pairs> {
        let [val, x, y] = [part(&val, &[])?, part(&x, &[])?, part(y, &[])?];
        let entries = |row: usize| starts[row] as usize..starts[row + 1] as usize;
        let product = |row| entries(row).map(|at| val[at] * x[columns[at] as usize]).sum();
        Ok(sample(m, 5000).map(|row| (y[row], product(row))).collect())
    };
    let mut y = bench.zeros(&[m])?;
    let launch = |driver: Driver<'_>, y: &mut _| driver.take(Spmv::call(&ptr, &col, &val, &x, y));
    bench.run("numerical_spmv", (&mut y, 1e-5), launch, compare)?;
    let launch =
        |driver: Driver<'_>, y: &mut _| driver.take(SpmvJagged::call(&ptr, &col, &val, &x, y));
    bench.run("numerical_spmv_jagged", (&mut y, 1e-5), launch, compare)
}

fn nearest_centres(bench: &Bench) -> Result<()> {
    let [n, k, d] = bench.size([70, 45, 24], [1 << 20, 1024, 64]);
    let x = bench.normal::<bf16>(&[n, d], 1, 1.0, 0.0)?;
    let centres = bench.normal::<bf16>(&[k, d], 2, 1.0, 0.0)?;
    let compare = |labels: &Tensor<i32>| {
        let (labels, centres) = (labels.to_vec()?, part(&centres, &[])?);
        let pair = |point: usize| {
            let x = part(&x, &[point])?;
            let distance =
                |centre: &[f64]| x.iter().zip(centre).map(|(a, b)| (a - b).powi(2)).sum();
            let distances: Vec<f64> = centres.chunks(d).map(distance).collect();
            Ok((
                distances[labels[point] as usize],
                distances.into_iter().fold(f64::INFINITY, f64::min),
            ))
        };
        sample(n, 100).map(pair).collect()
    };
    let launch =
        |driver: Driver<'_>, labels: &mut _| driver.take(Kmeans::call(&x, &centres, labels));
    bench.run("numerical_kmeans", (&mut bench.zeros(&[n])?, 1e-5), launch, compare)
}

fn gravity(bench: &Bench) -> Result<()> {
    let n = bench.size(77, 65536);
    let bodies = bench.normal::<f32>(&[4, n], 1, 1.0, 0.0)?;
    let compare = |pulls: &Tensor<f32>| {
        let [bodies, pulls] = [part(&bodies, &[])?, part(pulls, &[])?];
        let pull = |axis: usize, own: usize, other: usize| {
            let offset = |axis: usize| bodies[axis * n + other] - bodies[axis * n + own];
            let square: f64 = (0..3).map(|axis| offset(axis).powi(2)).sum();
            bodies[3 * n + other] * offset(axis) * (square + 0.01).powf(-1.5)
        };
        let total = |at: usize| (0..n).map(|other| pull(at / n, at % n, other)).sum();
        Ok(sample(3 * n, 60).map(|at| (pulls[at], total(at))).collect())
    };
    let launch = |driver: Driver<'_>, pulls: &mut _| driver.take(Nbody::call(&bodies, pulls));
    bench.run("numerical_nbody", (&mut bench.zeros(&[3, n])?, 1e-4), launch, compare)
}

fn losses(bench: &Bench) -> Result<()> {
    let [m, n] = bench.size([3, 700], [2048, 128_256]);
    let logits = bench.normal::<bf16>(&[m, n], 1, 3.0, 0.0)?;
    let target = |row: usize| row * 7919 % n;
    let targets = bench.integers(&Vec::from_iter((0..m).map(|row| target(row) as i32)))?;
    let compare = |gradient: &Tensor<bf16>| {
        let mut pairs = Vec::new();
        for row in sample(m, 3) {
            let logits = part(&logits, &[row])?;
            let sum: f64 = logits.iter().map(|x| x.exp()).sum();
            let expected = logits
                .iter()
                .enumerate()
                .map(|(at, x)| x.exp() / sum - f64::from(at == target(row)));
            pairs.extend(part(gradient, &[row])?.into_iter().zip(expected));
        }
        Ok(pairs)
    };
    let mut losses = bench.zeros(&[m])?;
    let mut gradient = bench.zeros(&[m, n])?;
    for (name, by_hand) in [("numerical_loss", false), ("numerical_loss_by_hand", true)] {
        let launch = |driver: Driver<'_>, gradient: &mut _| {
            driver.take(CrossEntropy::call(&logits, &targets, by_hand, &mut losses, gradient))
        };
        bench.run(name, (&mut gradient, 1e-2), launch, compare)?;
    }
    Ok(())
}
