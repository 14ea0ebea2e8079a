//! A model's files, from a folder or from the Hugging Face hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::hub::Hub;

pub enum Files {
    Folder(PathBuf),
    Hub(Hub),
}

impl Files {
    pub fn new(folder: Option<&Path>) -> Result<Files> {
        let Some(folder) = folder else { return Ok(Files::Hub(Hub::from_env()?)) };
        ensure!(folder.is_dir(), "{} is not a folder or a file", folder.display());
        Ok(Files::Folder(folder.to_owned()))
    }

    /// Whether a file is at hand, without a download.
    pub fn has(&self, name: &str) -> bool {
        match self {
            Files::Folder(folder) => folder.join(name).exists(),
            Files::Hub(hub) => hub.cached(name).is_some(),
        }
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        match self {
            Files::Folder(folder) => Ok(folder.join(name)),
            Files::Hub(hub) => hub.get(name),
        }
    }

    /// Reads a file, and drops the byte order mark that some editors add.
    pub fn read_text(&self, name: &str) -> Result<(PathBuf, Vec<u8>)> {
        let path = self.path(name)?;
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok((path, bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).to_vec()))
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let (path, bytes) = self.read_text(name)?;
        serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))
    }

    /// Returns the default value if the model has no such file.
    pub fn read_optional_json<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let exists = match self {
            Files::Folder(_) => self.has(name),
            Files::Hub(hub) => hub.get_optional(name)?.is_some(),
        };
        if exists { self.read_json(name) } else { Ok(T::default()) }
    }
}
