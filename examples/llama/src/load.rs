//! Brings tensors to the device, from a checkpoint or at random. Projections of one input become one matrix.

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ninetooth::ops::{Fp8, GgufType, Quantised, Weights, alloc};
use ninetooth::prelude::*;

use crate::checkpoint::{Checkpoint, Kind, Stored};

/// The rows and the columns that share a scale in fp8, where blocks do.
const BLOCK: usize = 128;

pub enum Source {
    Files(Checkpoint),
    /// Matrices are of this type, if there is one.
    Random(Option<GgufType>),
}

pub struct Loader<'a> {
    source: &'a Source,
    device: &'a Device,
    progress: ProgressBar,
}

/// A tensor's name, and its number of rows.
pub type Part = (String, usize);

impl<'a> Loader<'a> {
    pub fn new(source: &'a Source, device: &'a Device) -> Result<Self> {
        let progress = match source {
            Source::Files(all) => ProgressBar::new(all.values().map(|it| it.bytes as u64).sum()),
            Source::Random(_) => ProgressBar::hidden(),
        };
        let style = ProgressStyle::with_template("loading {wide_bar} {bytes}/{total_bytes}")?;
        let progress = progress.with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Loader { source, device, progress })
    }

    pub fn has(&self, name: &str) -> bool {
        matches!(self.source, Source::Files(checkpoint) if checkpoint.contains_key(name))
    }

    /// Vectors, one after another.
    pub fn vector<T: Float>(&self, parts: &[Part]) -> Result<Tensor<T>> {
        let Source::Files(checkpoint) = self.source else {
            return self.random(&[parts.iter().map(|(_, length)| length).sum()], 0.02);
        };
        let stored = find_all(checkpoint, parts, &[])?;
        self.joined(&stored, |stored| self.floats(stored))
    }

    /// Matrices with rows of `k`, one under another. There are several results only if their types differ.
    pub fn matrices<T: Float>(&self, parts: &[Part], k: usize) -> Result<Vec<Weights<T>>> {
        let Source::Files(checkpoint) = self.source else {
            return Ok(vec![self.random_weights(&[parts.iter().map(|(_, n)| n).sum(), k])?]);
        };
        let stored = find_all(checkpoint, parts, &[k])?;
        let alike = stored.chunk_by(|a, b| is_alike(a, b));
        alike.map(|stored| self.weights(checkpoint, stored, &[])).collect()
    }

    /// The same for all experts, whose parts are listed one expert after another.
    pub fn experts<T: Float>(
        &self,
        experts: usize,
        parts: &[Part],
        k: usize,
    ) -> Result<Weights<T>> {
        let Source::Files(checkpoint) = self.source else {
            let rows: usize = parts.iter().map(|(_, n)| n).sum();
            return self.random_weights(&[experts, rows / experts, k]);
        };
        let stored = find_all(checkpoint, parts, &[k])?;
        if let Some(other) = stored.iter().find(|other| !is_alike(stored[0], other)) {
            bail!("{other} must have the type of `{}`", stored[0].name);
        }
        self.weights(checkpoint, &stored, &[experts])
    }

    /// `experts` is the first dimension of the result, if it has three.
    fn weights<T: Float>(
        &self,
        checkpoint: &Checkpoint,
        stored: &[&Stored],
        experts: &[usize],
    ) -> Result<Weights<T>> {
        Ok(match stored[0].kind {
            Ok(Kind::Gguf(kind)) => {
                let blocks = self.joined(stored, |stored| self.raw(stored))?;
                Weights::Quantised(Quantised::from_gguf(&by_expert(&blocks, experts)?, kind)?)
            }
            Ok(Kind::Fp8) => {
                let values = self.joined(stored, |stored| self.raw(stored))?.bitcast()?;
                let scales = self.fp8_scales(checkpoint, stored)?;
                let values = by_expert(&values, experts)?;
                Weights::Fp8(Fp8 { values, scales: by_expert(&scales, experts)? })
            }
            _ => Weights::Plain(by_expert(&self.joined(stored, |it| self.floats(it))?, experts)?),
        })
    }

    /// The scales of fp8 matrices that lie one under another. They are by block if no block spans two, and else by row.
    fn fp8_scales(&self, checkpoint: &Checkpoint, matrices: &[&Stored]) -> Result<Tensor<f32>> {
        let mut by_row = Vec::new();
        let mut are_blocks = true;
        for matrix in matrices {
            let [n, k] = [matrix.shape[0], matrix.shape[1]];
            let named = |suffix| checkpoint.get(&format!("{}_{suffix}", matrix.name));
            let stored = named("scale_inv").or(named("scale"));
            let stored =
                stored.with_context(|| format!("the weights lack `{}_scale_inv`", matrix.name))?;
            let (height, columns) = match stored.shape[..] {
                [down, across] if [down, across] == [n, k].map(|size| size.div_ceil(BLOCK)) => {
                    (BLOCK, across)
                }
                [rows] | [rows, 1] if rows == n => (1, 1),
                [] | [1] | [1, 1] => (n, 1),
                _ => bail!(
                    "{stored} is {:?}, which is no scale for each 128 by 128, row or tensor",
                    stored.shape
                ),
            };
            are_blocks &= height == BLOCK && n.is_multiple_of(BLOCK);
            let scales = self.floats::<f32>(stored)?.to_vec()?;
            by_row.extend((0..n).map(|row| scales[row / height * columns..][..columns].to_vec()));
            ensure!(
                by_row[0].len() == columns,
                "{stored} must be by block only if those beside it are"
            );
        }
        let rows: Vec<_> = by_row.into_iter().step_by(if are_blocks { BLOCK } else { 1 }).collect();
        Ok(Tensor::from_slice(self.device, [rows.len(), rows[0].len()], &rows.concat())?)
    }

    /// Tensors one after another along their first dimension.
    fn joined<U: Element>(
        &self,
        stored: &[&Stored],
        load: impl Fn(&Stored) -> Result<Tensor<U>>,
    ) -> Result<Tensor<U>> {
        let mut parts = stored.iter().map(|&stored| load(stored)).collect::<Result<Vec<_>>>()?;
        match parts.len() {
            1 => Ok(parts.remove(0)),
            _ => Ok(alloc::concat(&Vec::from_iter(&parts), 0)?),
        }
    }

    /// A tensor's bytes, in as many rows as it has.
    fn raw(&self, stored: &Stored) -> Result<Tensor<u8>> {
        let bytes = stored.read().with_context(|| format!("cannot read {stored}"))?;
        self.progress.inc(bytes.len() as u64);
        let rows = stored.shape.first().copied().unwrap_or(1);
        Ok(Tensor::from_slice(self.device, [rows, bytes.len() / rows], &bytes)?)
    }

    fn floats<T: Float>(&self, stored: &Stored) -> Result<Tensor<T>> {
        fn convert<S: Float, T: Float>(bytes: &Tensor<u8>) -> ninetooth::Result<Tensor<T>> {
            if S::DTYPE == T::DTYPE { bytes.bitcast() } else { alloc::cast(&bytes.bitcast::<S>()?) }
        }

        let convert = match &stored.kind {
            Ok(Kind::F16) => convert::<f16, T>,
            Ok(Kind::Bf16) => convert::<bf16, T>,
            Ok(Kind::F32) => convert::<f32, T>,
            Ok(other) => bail!("{stored} is of {other:?}, which is supported only for matrices"),
            Err(other) => bail!("{stored} is of {other}, which is not supported"),
        };
        Ok(convert(&self.raw(stored)?)?.reshape(&stored.shape)?)
    }

    fn random_weights<T: Float>(&self, shape: &[usize]) -> Result<Weights<T>> {
        let Source::Random(Some(kind)) = *self.source else {
            return Ok(Weights::Plain(self.random(shape, 0.02)?));
        };
        let (weights, bytes) = kind.block();
        let (rows, k) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        ensure!(k.is_multiple_of(weights), "rows of {k} are not whole blocks of {kind:?}");
        // Bytes this small make scales that are small too.
        let blocks = self.random(&[rows, &[k / weights * bytes]].concat(), 5.0)?;
        Ok(Weights::Quantised(Quantised::from_gguf(&blocks, kind)?))
    }

    fn random<U: Number>(&self, shape: &[usize], deviation: f32) -> Result<Tensor<U>> {
        #[kernel]
        fn fill<U: Number>(seed: u64, deviation: f32, x: &mut Tensor<U>) {
            apply(arrange::elements(x), |x| x.store(random_normal(seed, x.position()) * deviation));
        }

        let mut x = Tensor::empty(self.device, shape)?;
        self.progress.inc(1);
        fill(self.progress.position(), deviation, &mut x)?;
        Ok(x)
    }
}

/// The plain values of some weights.
pub fn plain<T: Float>(weights: &Weights<T>) -> Result<Tensor<T>> {
    match weights {
        Weights::Plain(weights) => Ok(weights.slice(0, ..)?),
        Weights::Quantised(weights) => Ok(alloc::dequantise(weights)?),
        _ => bail!("an embedding in fp8 is not supported"),
    }
}

/// Checks the shape of each tensor, before any is read. `columns` is the rest of it.
fn find_all<'a>(all: &'a Checkpoint, parts: &[Part], columns: &[usize]) -> Result<Vec<&'a Stored>> {
    let find = |(name, rows): &Part| {
        let stored = all.get(name).ok_or_else(|| anyhow!("the weights lack `{name}`"))?;
        let expected = [&[*rows], columns].concat();
        ensure!(
            stored.shape == expected,
            "{stored} is {:?}, and the model's sizes imply {expected:?}",
            stored.shape
        );
        Ok(stored)
    };
    parts.iter().map(find).collect()
}

/// Whether two matrices can be parts of one.
fn is_alike(a: &Stored, b: &Stored) -> bool {
    let is_float = |stored: &Stored| matches!(stored.kind, Ok(Kind::F16 | Kind::Bf16 | Kind::F32));
    a.kind == b.kind || is_float(a) && is_float(b)
}

fn by_expert<U: Element>(rows: &Tensor<U>, experts: &[usize]) -> Result<Tensor<U>> {
    let each = rows.shape()[0] / experts.iter().product::<usize>();
    Ok(rows.reshape([experts, &[each, rows.shape()[1]]].concat())?)
}
