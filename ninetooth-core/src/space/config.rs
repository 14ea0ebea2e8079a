//! Configs: by name for users and the cache, and by position for the compiler.

use std::collections::BTreeMap;
use std::fmt;

use crate::commas;
use crate::trace::Trace;

/// Values for a kernel's block sizes, by name, and for `"warps"`: the warps that run one program on
/// a GPU, a power of two up to 32.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Config(BTreeMap<String, usize>);

impl Config {
    /// A config with no values.
    pub fn new() -> Config {
        Config::default()
    }

    /// Sets one value.
    #[must_use]
    pub fn with(mut self, name: &str, value: usize) -> Config {
        self.0.insert(name.to_owned(), value);
        self
    }

    /// One value, if it is set.
    pub fn get(&self, name: &str) -> Option<usize> {
        self.0.get(name).copied()
    }

    /// All values, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(name, &value)| (name.as_str(), value))
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&commas(self.iter().map(|(name, value)| format!("{name} = {value}"))))
    }
}

/// A value for each of a trace's meta symbols, and last the number of warps.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Point(Vec<i64>);

impl Point {
    pub fn new(values: Vec<i64>) -> Point {
        Point(values)
    }

    /// `None` unless the config has every value.
    pub fn of(config: &Config, trace: &Trace) -> Option<Point> {
        let values = Point::names(trace).map(|name| i64::try_from(config.get(name)?).ok());
        values.collect::<Option<_>>().map(Point)
    }

    pub fn config(&self, trace: &Trace) -> Config {
        let pairs = Point::names(trace).zip(&self.0);
        pairs.fold(Config::new(), |config, (name, &value)| config.with(name, value as usize))
    }

    pub(super) fn names(trace: &Trace) -> impl Iterator<Item = &str> {
        trace.metas.iter().map(|meta| meta.name.as_str()).chain(["warps"])
    }

    pub fn values(&self) -> &[i64] {
        &self.0
    }

    pub fn metas(&self) -> &[i64] {
        &self.0[..self.0.len() - 1]
    }

    pub fn warps(&self) -> usize {
        self.0[self.0.len() - 1] as usize
    }
}
