//! Lets one process tune or probe while the others wait for its result.
//!
//! The locks are the operating system's, so they end with their holder. Nothing depends on them but
//! saved work: without one, or after too long a wait, a process does the work itself.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ninetooth_core::Hash;

use super::{Cache, Kind, make_folder_for};

const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(10);

pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Cache {
    /// Look for the entry again once this returns.
    pub(crate) fn lock(&self, key: Hash) -> Option<Lock> {
        self.lock_within(key, PATIENCE)
    }

    pub(super) fn lock_within(&self, key: Hash, patience: Duration) -> Option<Lock> {
        let (path, start) = (self.path(Kind::Lock, key)?, Instant::now());
        make_folder_for(&path).ok()?;
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path).ok()?;
        loop {
            match file.try_lock() {
                Ok(()) => return Some(Lock { path, _file: file }),
                Err(TryLockError::WouldBlock) if start.elapsed() < patience => sleep(POLL),
                Err(TryLockError::WouldBlock) => {
                    tracing::warn!(
                        "another process has held {} for {patience:?}: going on without it",
                        path.display()
                    );
                    return None;
                }
                Err(TryLockError::Error(_)) => return None,
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
