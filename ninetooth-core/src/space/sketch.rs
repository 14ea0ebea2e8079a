//! A first cut of the block sizes of a kernel with products, made on the trace itself. Specialising each
//! of the hundreds that the inequalities leave would take longer than compiling the best.

use super::runs::for_each_run;
use super::{Point, Space};
use crate::Target;
use crate::symbolic::{Expr, Var};
use crate::tile::Op;

/// The choices of block sizes that go on to the cost model.
const KEPT: usize = 80;

impl Space<'_> {
    /// Keeps the points, which are in order, whose block sizes waste the least.
    pub(super) fn keep_promising(&self, points: &mut Vec<Point>) {
        let choices = points.chunk_by(|a, b| a.metas == b.metas).map(|alike| &alike[0].metas);
        let mut choices: Vec<_> =
            choices.map(|metas| (self.cycles(metas), metas.clone())).collect();
        choices.sort_by(|a, b| a.0.total_cmp(&b.0));
        choices.truncate(KEPT);
        points.retain(|point| choices.iter().any(|(_, metas)| *metas == point.metas));
    }

    /// Those of one processor: for each product a start, the multiplications and the factors' bytes.
    fn cycles(&self, metas: &[i64]) -> f64 {
        let known = |var| match var {
            Var::Meta(index) => Some(metas[index]),
            other => other.among(&self.binding.values),
        };
        let value = |expr: &Expr| self.value(expr, metas) as f64;
        let has_cores = matches!(self.machine.target, Target::Gpu(arch) if arch.has_pipelines());
        let stage = |stage: &crate::trace::Stage| {
            let mut program = 200.0;
            for_each_run(&stage.function.body, &known, 1.0, &mut |statement, runs| {
                let Op::Dot { operands: [a, b, _], rough } = statement.op else { return };
                let (a, b) = (stage.function.ty(a), stage.function.ty(b));
                let ([m, k, n], size) =
                    ([&a.shape[0], &a.shape[1], &b.shape[1]].map(value), a.dtype.size() as f64);
                let rate =
                    if has_cores && m >= 16.0 && (size <= 2.0 || rough) { 2048.0 } else { 32.0 };
                program += runs * (100.0 + m * n * k / rate + (m + n) * k * size / 48.0);
            });
            program
                * (stage.grid.iter().map(value).product::<f64>() / self.machine.processors as f64)
                    .ceil()
        };
        self.trace.stages.iter().map(stage).sum()
    }
}
