//! The text of a report. What a user can change comes first, and the space of configs last.

use std::fmt::{self, Display, Formatter};

use super::report::{Access, Apply, Buffer, Dot, Launch, Prose, Refusal};
use crate::tune::Bound;
use crate::{Site, commas};

impl Display for Launch {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Prose { device, tensors, choice, space } = &self.prose;
        write!(f, "{} on {device}\n{tensors}", self.kernel)?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        self.write_times(f)?;
        self.applies.iter().try_for_each(|apply| write_apply(f, apply))?;
        write!(f, "winner: {} ({choice})\n{space}", self.config)
    }
}

impl Launch {
    fn write_times(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(bound) = self.bound.map(|bound| bound.as_secs_f64()) else { return Ok(()) };
        let total = |part: fn(&Bound) -> f64| {
            self.applies.iter().map(|apply| part(&apply.work)).sum::<f64>()
        };
        if let Some(time) = self.time.map(|time| time.as_secs_f64()) {
            write!(f, "time: {:.1} µs, against a ", time * 1e6)?;
        }
        let memory = total(|work| work.memory_time);
        write!(
            f,
            "bound of {:.1} µs at peak rates: {:.1} µs to move {:.2} MB",
            bound * 1e6,
            memory * 1e6,
            total(|work| work.bytes) / 1e6
        )?;
        match total(|work| work.flops) {
            0.0 => writeln!(f),
            flops => writeln!(
                f,
                ", and {:.1} µs for {:.2} GFLOP",
                total(|work| work.compute_time) * 1e6,
                flops / 1e9
            ),
        }
    }
}

fn write_apply(f: &mut Formatter<'_>, apply: &Apply) -> fmt::Result {
    let Apply { programs, index_bits, threads, estimated_registers, register_budget, .. } = apply;
    let where_needed = if apply.mixes_widths { " where they are needed" } else { "" };
    writeln!(
        f,
        "apply at {}: a grid of {programs}, with {index_bits}-bit indices{where_needed}",
        line(apply.location)
    )?;
    let advice = "use smaller tiles, or more warps";
    match apply.spills {
        Some(true) => writeln!(f, "  ! registers spill to local memory: {advice}")?,
        None if estimated_registers > register_budget => {
            writeln!(
                f,
                "  ! registers may spill, since a thread has only {register_budget}: {advice}"
            )?;
        }
        _ => {}
    }
    for alike in apply.refusals.chunk_by(|a, b| a.path == b.path && a.reason == b.reason) {
        let subjects = alike
            .iter()
            .map(|refusal| format!("{} at {}", refusal.subject, line(refusal.location)));
        let Refusal { path, reason, .. } = &alike[0];
        writeln!(f, "  ! no {path} for {}: {reason}", commas(subjects))?;
    }
    for Dot { location, shape, instruction, operands, .. } in &apply.dots {
        writeln!(f, "  dot {shape:?} at {}: {instruction}, {operands}", line(location))?;
    }
    for Access { location, operation, tensor, shape, route, narrowed_because } in &apply.accesses {
        write!(f, "  {operation} {tensor} {shape:?} at {}: {route}", line(location))?;
        narrowed_because.iter().try_for_each(|reason| write!(f, "; no wider because {reason}"))?;
        writeln!(f)?;
    }
    writeln!(f, "  {threads} threads: {}", apply.roles)?;
    match apply.registers {
        Some(count) => writeln!(
            f,
            "  {count} registers at launch, and a thread of the program may have {register_budget}"
        )?,
        None => writeln!(
            f,
            "  about {estimated_registers} registers of {register_budget} (an estimate: a GPU gives the count)"
        )?,
    }
    writeln!(f, "  {} bytes of shared memory", apply.shared_bytes)?;
    apply
        .buffers
        .iter()
        .try_for_each(|Buffer { name, bytes }| writeln!(f, "    {bytes:6} for {name}"))
}

fn line(site: Site) -> String {
    format!("{}:{}", site.file(), site.line())
}
