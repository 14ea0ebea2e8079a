//! The disk cache, in which any failure is a miss.
//!
//! An entry is one file, named by the hash of all that it depends on. It holds a format version and
//! a checksum of its key and content, and is renamed into place, so readers in any thread or process
//! see it whole or not at all, and need no lock.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use ninetooth_core::Hash;
use serde_json::{Value, json};

const FORMAT: u64 = 1;

/// A larger file is no entry of ours.
const MAX_BYTES: u64 = 64 << 20;

pub struct Cache {
    folder: Option<PathBuf>,
    warned: Once,
}

impl Cache {
    pub fn new(folder: Option<PathBuf>) -> Cache {
        if folder.is_none() {
            tracing::warn!("there is no cache folder, so nothing is kept: set NINETOOTH_CACHE_DIR");
        }
        Cache { folder, warned: Once::new() }
    }

    pub fn none() -> Cache {
        Cache { folder: None, warned: Once::new() }
    }

    /// `kind` is the entry's subfolder.
    pub fn read_json(&self, kind: &str, key: Hash) -> Option<Value> {
        let mut entry: Value = serde_json::from_slice(&self.read(kind, key, "json")?).ok()?;
        let content = entry.get_mut("content")?.take();
        (entry["format"] == FORMAT
            && entry["checksum"] == checksum(key, content.to_string().as_bytes()))
        .then_some(content)
    }

    pub fn write_json(&self, kind: &str, key: Hash, content: &Value) {
        let checksum = checksum(key, content.to_string().as_bytes());
        let entry = json!({ "format": FORMAT, "checksum": checksum, "content": content });
        self.write(kind, key, "json", format!("{entry:#}\n").as_bytes());
    }

    pub fn read_cubin(&self, key: Hash) -> Option<Vec<u8>> {
        let mut header = self.read("cubin", key, "bin")?;
        let cubin = header.split_off(header.iter().position(|&byte| byte == b'\n')? + 1);
        (header == cubin_header(key, &cubin).as_bytes()).then_some(cubin)
    }

    pub fn write_cubin(&self, key: Hash, cubin: &[u8]) {
        self.write("cubin", key, "bin", &[cubin_header(key, cubin).as_bytes(), cubin].concat());
    }

    fn read(&self, kind: &str, key: Hash, extension: &str) -> Option<Vec<u8>> {
        let path = self.folder.as_ref()?.join(kind).join(format!("{key}.{extension}"));
        fs::metadata(&path).ok().filter(|about| about.is_file() && about.len() <= MAX_BYTES)?;
        fs::read(path).ok()
    }

    fn write(&self, kind: &str, key: Hash, extension: &str, bytes: &[u8]) {
        let Some(folder) = &self.folder else { return };
        if let Err(error) = write_whole(&folder.join(kind), &format!("{key}.{extension}"), bytes) {
            let folder = folder.display();
            self.warned
                .call_once(|| tracing::warn!("cannot write to the cache in {folder}: {error}"));
        }
    }
}

fn checksum(key: Hash, content: &[u8]) -> String {
    Hash::of(&[key.to_string().as_bytes(), content]).to_string()
}

fn cubin_header(key: Hash, cubin: &[u8]) -> String {
    format!("ninetooth cubin {FORMAT} {}\n", checksum(key, cubin))
}

fn write_whole(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    // The cache holds code that will be run.
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_misplaced_cubin_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(folder.path().into()));
        let (key, other) = (Hash::of(&["a"]), Hash::of(&["b"]));
        let path = |key: Hash| folder.path().join(format!("cubin/{key}.bin"));
        cache.write_cubin(key, b"machine\ncode");
        assert_eq!(cache.read_cubin(key).unwrap(), b"machine\ncode");
        let whole = fs::read(path(key)).unwrap();
        fs::write(path(other), &whole).unwrap();
        assert_eq!(cache.read_cubin(other), None);
        for place in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[place] ^= 1;
            for damaged in [&flipped[..], &whole[..place]] {
                fs::write(path(key), damaged).unwrap();
                assert_eq!(cache.read_cubin(key), None);
            }
        }
    }
}
