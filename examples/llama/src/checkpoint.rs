//! Where each tensor of a model is stored, and in what type. Tensors go by their names in transformers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ninetooth::ops::GgufType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::files::Files;

const INDEX: &str = "model.safetensors.index.json";

/// The longest header that the safetensors format allows.
const MAX_HEADER: u64 = 100_000_000;

pub type Checkpoint = BTreeMap<String, Stored>;

/// A tensor whose bytes are known to lie within its file.
#[derive(Clone)]
pub struct Stored {
    /// Its name in the file.
    pub name: String,
    /// The name of its type, if that is not supported.
    pub kind: Result<Kind, String>,
    pub shape: Vec<usize>,
    pub path: PathBuf,
    pub start: u64,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    F16,
    Bf16,
    F32,
    Fp8,
    Gguf(GgufType),
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Stored {
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut file = File::open(&self.path)?;
        let mut bytes = vec![0; self.bytes];
        file.seek(SeekFrom::Start(self.start))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Fails if a file of this length was cut before the tensor's end.
    pub fn check_within(&self, length: u64) -> Result<()> {
        let end = self.start.saturating_add(self.bytes as u64);
        ensure!(end <= length, "it has {length} bytes, and `{}` ends at {end}", self.name);
        Ok(())
    }
}

impl std::fmt::Display for Stored {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}` of {}", self.name, self.path.display())
    }
}

/// Reads the headers of `model.safetensors`, or of the shards that its index names.
pub fn of_safetensors(files: &Files) -> Result<Checkpoint> {
    let shards: BTreeSet<_> = match files.has(INDEX) {
        true => files.read_json::<Index>(INDEX)?.weight_map.into_values().collect(),
        false => ["model.safetensors".to_owned()].into(),
    };
    let mut checkpoint = Checkpoint::new();
    for shard in shards {
        let path = files.path(&shard)?;
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let tensors =
            read_header(file, &path).with_context(|| format!("{} is damaged", path.display()))?;
        checkpoint.extend(tensors.into_iter().map(|stored| (stored.name.clone(), stored)));
    }
    Ok(checkpoint)
}

fn read_header(mut file: File, path: &Path) -> Result<Vec<Stored>> {
    let length = file.metadata()?.len();
    let mut size = [0; 8];
    file.read_exact(&mut size)?;
    let size = u64::from_le_bytes(size);
    ensure!(size <= length.min(MAX_HEADER), "it has {length} bytes, and a header of {size}");
    let mut header = vec![0; size as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header)?;
    let tensor = |name: String| {
        let info = header.info(&name).context("the header lists a tensor twice")?;
        let kind = match info.dtype {
            Dtype::F16 => Ok(Kind::F16),
            Dtype::BF16 => Ok(Kind::Bf16),
            Dtype::F32 => Ok(Kind::F32),
            Dtype::F8_E4M3 => Ok(Kind::Fp8),
            other => Err(other.to_string()),
        };
        let (first, end) = info.data_offsets;
        let start = (8 + size).saturating_add(first as u64);
        let shape = info.shape.clone();
        let stored = Stored { name, kind, shape, path: path.to_owned(), start, bytes: end - first };
        stored.check_within(length).map(|()| stored)
    };
    header.offset_keys().into_iter().map(tensor).collect()
}
