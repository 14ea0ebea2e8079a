//! Makes the producers' steps.

use super::schedule::Schedule;
use super::steps::{Loop, Step};
use crate::ir::{Block, Op, Statement};

pub fn steps(schedule: &Schedule, block: &Block) -> Vec<Step> {
    block.statements.iter().flat_map(|statement| steps_of(schedule, statement)).collect()
}

fn steps_of(schedule: &Schedule, statement: &Statement) -> Vec<Step> {
    for (index, pipeline) in schedule.pipelines.iter().enumerate() {
        if let Some(load) = pipeline.loads.iter().position(|load| load.statement == statement.id) {
            let is_last =
                pipeline.fetched().last().is_some_and(|last| last.statement == statement.id);
            let acquire = (load == 0).then_some(Step::AcquireEmpty { pipeline: index });
            let commit = is_last.then_some(Step::Commit { pipeline: index });
            return [acquire, Some(Step::Fill { pipeline: index, load }), commit]
                .into_iter()
                .flatten()
                .collect();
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
