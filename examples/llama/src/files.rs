//! A model's files, from a folder or from the Hugging Face hub.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::Cache;
use hf_hub::api::tokio::ApiBuilder;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use tokio::time::timeout;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// How long the hub may be silent.
const PATIENCE: Duration = Duration::from_secs(300);

pub enum Files {
    Folder(PathBuf),
    Hub,
}

impl Files {
    pub fn new(folder: Option<&Path>) -> Result<Files> {
        let Some(folder) = folder else { return Ok(Files::Hub) };
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        Ok(Files::Folder(folder.to_owned()))
    }

    /// For files that the default model does not need.
    pub fn has(&self, name: &str) -> bool {
        matches!(self, Files::Folder(folder) if folder.join(name).exists())
    }

    pub fn read(&self, name: &str) -> Result<(PathBuf, Vec<u8>)> {
        let path = match self {
            Files::Folder(folder) => folder.join(name),
            Files::Hub => download(name)
                .with_context(|| format!("cannot download {name} of {DEFAULT_MODEL}"))?,
        };
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok((path, bytes))
    }

    /// Without the byte order mark that some editors add.
    pub fn read_text(&self, name: &str) -> Result<(PathBuf, Vec<u8>)> {
        let (path, bytes) = self.read(name)?;
        Ok((path, bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).to_vec()))
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let (path, bytes) = self.read_text(name)?;
        serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))
    }
}

/// Takes a file from the hub's cache, or fetches it with one plain request. hf-hub's own download needs
/// headers on ranged requests that some mirrors leave out.
fn download(name: &str) -> Result<PathBuf> {
    let cache = Cache::from_env();
    let folder = cache.path().with_file_name("ninetooth").join(DEFAULT_MODEL);
    let path = cache.model(DEFAULT_MODEL.to_owned()).get(name).unwrap_or_else(|| folder.join(name));
    if path.exists() {
        return Ok(path);
    }
    let mut file = fs::create_dir_all(&folder)
        .and_then(|()| NamedTempFile::new_in(&folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    let api = ApiBuilder::from_env().build()?;
    let request = api.client().get(api.model(DEFAULT_MODEL.to_owned()).url(name));
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut response = timeout(PATIENCE, request.send()).await??.error_for_status()?;
        let length = response.content_length().unwrap_or(0);
        eprintln!("downloading {name}, {}", HumanBytes(length));
        let bar = ProgressBar::new(length).with_style(style).with_message(name.to_owned());
        while let Some(chunk) = timeout(PATIENCE, response.chunk()).await?? {
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        bar.finish_and_clear();
        anyhow::Ok(())
    })?;
    file.persist(&path)?;
    Ok(path)
}
