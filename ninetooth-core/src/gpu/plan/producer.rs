//! Makes the producers' steps.

use super::schedule::Schedule;
use super::steps::{Loop, Step};
use crate::ir::{Block, Op, Statement};

pub fn steps(schedule: &Schedule, block: &Block) -> Vec<Step> {
    let mut steps: Vec<_> =
        block.statements.iter().flat_map(|statement| steps_of(schedule, statement)).collect();
    steps.dedup_by(|later, earlier| match (earlier, later) {
        (Step::FillByTma { pipeline, loads }, Step::FillByTma { pipeline: same, loads: more })
            if pipeline == same =>
        {
            loads.append(more);
            true
        }
        _ => false,
    });
    steps
}

fn steps_of(schedule: &Schedule, statement: &Statement) -> Vec<Step> {
    for (index, pipeline) in schedule.pipelines.iter().enumerate() {
        if let Some(load) = pipeline.loads.iter().position(|load| load.statement == statement.id) {
            let is_last =
                pipeline.fetched().last().is_some_and(|last| last.statement == statement.id);
            let acquire = (load == 0).then_some(Step::AcquireEmpty { pipeline: index });
            let commit = is_last.then_some(Step::Commit { pipeline: index });
            let fill = match pipeline.loads[load].tma {
                Ok(_) => Step::FillByTma { pipeline: index, loads: vec![load] },
                Err(_) => Step::Fill { pipeline: index, load },
            };
            return [acquire, Some(fill), commit].into_iter().flatten().collect();
        }
    }
    vec![match &statement.op {
        Op::For { body, .. } => {
            Step::For(Loop::plain(statement.id, &body.yields, steps(schedule, body)))
        }
        Op::If { then, otherwise, .. } => Step::If {
            statement: statement.id,
            then: steps(schedule, then),
            otherwise: steps(schedule, otherwise),
        },
        _ => Step::Run(statement.id),
    }]
}
