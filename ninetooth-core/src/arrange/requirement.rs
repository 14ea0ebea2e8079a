//! Conditions on sizes, with the message to give when one fails.

use crate::Site;
use crate::symbolic::Expr;

/// A condition on sizes. It is checked while tracing if it can be decided then, and otherwise at
/// launch. One that names a block size restricts the tuner's search space.
#[derive(Clone, Debug)]
pub struct Requirement {
    /// Must be at least 0.
    pub holds: Expr,
    /// The message alternates between these and `values`.
    words: Vec<String>,
    values: Vec<Expr>,
    /// The condition as the user wrote it, for a `require!`.
    pub text: Option<String>,
    pub site: Option<Site>,
    /// For a broadcast, the old size and the new one. They are equal unless the old one is 1.
    pub broadcast: Option<[Expr; 2]>,
}

impl Requirement {
    /// Starts the message. [`value`](Self::value) and [`words`](Self::words) continue it.
    pub fn new(holds: Expr, words: impl Into<String>) -> Requirement {
        Requirement {
            holds,
            words: vec![words.into()],
            values: Vec::new(),
            text: None,
            site: None,
            broadcast: None,
        }
    }

    /// The same message, for another condition.
    pub fn that(self, holds: Expr) -> Requirement {
        Requirement { holds, ..self }
    }

    pub fn at(self, site: Option<Site>) -> Requirement {
        Requirement { site, ..self }
    }

    pub fn words(mut self, words: &str) -> Requirement {
        self.words[self.values.len()] += words;
        self
    }

    pub fn value(mut self, value: &Expr) -> Requirement {
        self.values.push(value.clone());
        self.words.push(String::new());
        self
    }

    pub fn shape(mut self, shape: &[Expr]) -> Requirement {
        self = self.words("[");
        for (axis, extent) in shape.iter().enumerate() {
            self = self.words(if axis == 0 { "" } else { ", " }).value(extent);
        }
        self.words("]")
    }

    /// The message, with values shown as names or as numbers.
    pub fn message(&self, show: &dyn Fn(&Expr) -> String) -> String {
        let values = self.values.iter().map(show).chain([String::new()]);
        self.words.iter().zip(values).map(|(words, value)| format!("{words}{value}")).collect()
    }
}
