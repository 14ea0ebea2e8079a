//! Measures the cache, keeps it within its limit, and empties it. Only files that are named as
//! ninetooth names its own are ever counted or removed.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use ninetooth_core::Result;

use super::{Cache, Kind, UNFINISHED, is_key};

/// The folder is measured at a process's first write, and then after each such part of the limit.
const PARTS: u64 = 16;

/// A lock or an unfinished file this old was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// How much a cache holds, or held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Of all kinds.
    pub files: usize,
    /// Of their contents.
    pub bytes: u64,
}

pub(super) struct Stored {
    pub kind: Kind,
    /// `None` for a file that is not whole yet.
    pub key: Option<String>,
    path: PathBuf,
    bytes: u64,
    pub used: SystemTime,
}

impl Cache {
    /// What it holds.
    pub fn usage(&self) -> Result<Usage> {
        self.files().map(|files| usage(&files))
    }

    /// Removes all that ninetooth wrote, imported configs too, and says how much that was.
    pub fn clear(&self) -> Result<Usage> {
        let files = self.files()?;
        for file in &files {
            absent_is_fine(fs::remove_file(&file.path))
                .map_err(|cause| self.failure("clear", &cause))?;
        }
        // One that holds someone else's files stays.
        self.subfolders().for_each(|(_, folder)| drop(fs::remove_dir(folder)));
        Ok(usage(&files))
    }

    fn subfolders(&self) -> impl Iterator<Item = (Kind, PathBuf)> {
        Kind::ALL.into_iter().filter_map(|kind| Some((kind, self.folder()?.join(kind.names().0))))
    }

    pub(super) fn files(&self) -> Result<Vec<Stored>> {
        let mut files = Vec::new();
        for (kind, folder) in self.subfolders() {
            let entries = absent_is_fine(fs::read_dir(folder))
                .map_err(|cause| self.failure("read", &cause))?;
            let stored = |entry: fs::DirEntry| {
                let (name, path) = (entry.file_name().into_string().ok()?, entry.path());
                let key = name
                    .rsplit_once('.')
                    .filter(|&(key, extension)| is_key(key) && extension == kind.names().1);
                (key.is_some() || name.starts_with(UNFINISHED)).then_some(())?;
                let about = entry.metadata().ok().filter(fs::Metadata::is_file)?;
                Some(Stored {
                    kind,
                    key: key.map(|(key, _)| key.to_owned()),
                    path,
                    bytes: about.len(),
                    used: about.modified().ok()?,
                })
            };
            files.extend(entries.into_iter().flatten().flatten().filter_map(stored));
        }
        Ok(files)
    }

    pub(super) fn note_written(&self, bytes: u64) {
        if self.allowance.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_err() {
            self.allowance.store(self.limit / PARTS, Relaxed);
            self.evict();
        }
    }

    /// Removes the entries that were used longest ago, until the allowance fits too. Imported configs
    /// cannot be made again, so they stay, and do not count.
    fn evict(&self) {
        let (mut files, mut kept) = (self.files().unwrap_or_default(), 0);
        files.sort_unstable_by_key(|file| std::cmp::Reverse(file.used));
        for file in files {
            let goes = match (file.kind, file.key) {
                (Kind::Lock, _) | (_, None) => file.used.elapsed().is_ok_and(|age| age > ABANDONED),
                (Kind::Imported, _) => false,
                _ => {
                    kept += file.bytes;
                    kept > self.limit - self.limit / PARTS
                }
            };
            if goes {
                fs::remove_file(file.path).ok();
            }
        }
    }
}

fn usage(files: &[Stored]) -> Usage {
    Usage { files: files.len(), bytes: files.iter().map(|file| file.bytes).sum() }
}

/// Another process may have removed it, or none may have made it yet.
fn absent_is_fine<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
