//! Configs: by name for users and the cache, and by position for the compiler.

use std::collections::BTreeMap;
use std::fmt;

use crate::commas;
use crate::schedule::Mapping;
use crate::trace::Trace;

/// Values for a kernel's block sizes, by name, and for `"warps"`: the warps that run one program on
/// a GPU, a power of two up to 32. A kernel with a `dot` also has `"stages"`, the tiles that are loaded
/// ahead, up to 8, and `"cluster"`, the programs that share their loads, 1 or 2. If one `dot` of a loop feeds
/// another, it has `"overlap"` too: how far products run beside other work, from 1 to 3.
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

/// A value for each of a trace's meta symbols, and how its programs are run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Point {
    pub metas: Vec<i64>,
    pub mapping: Mapping,
}

impl Point {
    /// From values in the order of their names, of which the first `metas` are meta symbols.
    pub fn new(values: &[i64], metas: usize) -> Point {
        let [warps, stages, cluster, overlap] =
            [0, 1, 2, 3].map(|index| values.get(metas + index).map_or(1, |&value| value as usize));
        Point {
            metas: values[..metas].to_vec(),
            mapping: Mapping { warps, stages, cluster, overlap },
        }
    }

    /// `None` unless the config has every block size. A setting that is newer than the config is 1.
    pub fn of(config: &Config, trace: &Trace) -> Option<Point> {
        let value = |name| config.get(name).or(Mapping::NAMES.contains(&name).then_some(1));
        let values = Point::names(trace).map(|name| i64::try_from(value(name)?).ok());
        values.collect::<Option<Vec<_>>>().map(|values| Point::new(&values, trace.metas.len()))
    }

    pub fn config(&self, trace: &Trace) -> Config {
        let pairs = Point::names(trace).zip(self.values());
        pairs.fold(Config::new(), |config, (name, value)| config.with(name, value as usize))
    }

    pub(super) fn names(trace: &Trace) -> impl Iterator<Item = &str> {
        trace.metas.iter().map(|meta| meta.name.as_str()).chain(trace.settings().iter().copied())
    }

    pub(super) fn values(&self) -> Vec<i64> {
        let Mapping { warps, stages, cluster, overlap } = self.mapping;
        self.metas
            .iter()
            .copied()
            .chain([warps, stages, cluster, overlap].map(|value| value as i64))
            .collect()
    }
}
