//! Reads the header of a GGUF file an entry at a time, so that an error can name the one that is damaged.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use gguf_rs_lib::format::{
    GGUFHeader, GGUFTensorType, GGUFValueType, Metadata, MetadataValue, TensorInfo,
};
use ninetooth::ops::GgufType;

use crate::checkpoint::{Kind, Stored};

pub fn read(file: File, path: &Path) -> Result<(Metadata, Vec<Stored>)> {
    let length = file.metadata()?.len();
    let reader = &mut BufReader::new(file);
    let header = GGUFHeader::read_from(reader)?;
    header.validate_comprehensive()?;
    let mut metadata = Metadata::new();
    for _ in 0..header.metadata_kv_count {
        let key = text(reader)?;
        let value = value(reader).with_context(|| format!("`{key}`"))?;
        metadata.insert(key, value);
    }
    let mut tensors = Vec::new();
    for _ in 0..header.tensor_count {
        let name = text(reader)?;
        reader.seek_relative(-8 - name.len() as i64)?;
        tensors.push(tensor(reader, path).with_context(|| format!("`{name}`"))?);
    }
    let data = reader.stream_position()?.next_multiple_of(metadata.tensor_alignment()? as u64);
    for stored in &mut tensors {
        stored.start = stored.start.saturating_add(data);
        stored.check_within(length)?;
    }
    Ok((metadata, tensors))
}

fn text(reader: &mut BufReader<File>) -> Result<String> {
    let name = MetadataValue::read_from(reader, GGUFValueType::String).context("a name")?;
    Ok(name.as_str().unwrap_or_default().to_owned())
}

fn value(reader: &mut BufReader<File>) -> Result<MetadataValue> {
    let kind = MetadataValue::read_from(reader, GGUFValueType::U32)?.as_u64().unwrap_or_default();
    Ok(MetadataValue::read_from(reader, GGUFValueType::from_u32(kind as u32)?)?)
}

/// Its start is counted from that of the data.
fn tensor(reader: &mut BufReader<File>, path: &Path) -> Result<Stored> {
    let info = TensorInfo::read_from(reader)?;
    let stored = GGUFTensorType::from_u32(info.tensor_type)?;
    let bytes = info.checked_element_count().and_then(|count| stored.checked_calculate_size(count));
    let bytes = bytes.context("its sizes are too large")?;
    Ok(Stored {
        kind: kind_of(stored),
        shape: info.dimensions.iter().rev().map(|&size| size as usize).collect(),
        path: path.to_owned(),
        start: info.offset,
        bytes: bytes.try_into()?,
        name: info.name,
    })
}

fn kind_of(stored: GGUFTensorType) -> Result<Kind, String> {
    Ok(match stored {
        GGUFTensorType::F16 => Kind::F16,
        GGUFTensorType::BF16 => Kind::Bf16,
        GGUFTensorType::F32 => Kind::F32,
        GGUFTensorType::Q4_0 => Kind::Gguf(GgufType::Q4_0),
        GGUFTensorType::Q5_0 => Kind::Gguf(GgufType::Q5_0),
        GGUFTensorType::Q4_1 => Kind::Gguf(GgufType::Q4_1),
        GGUFTensorType::Q5_1 => Kind::Gguf(GgufType::Q5_1),
        GGUFTensorType::Q8_0 => Kind::Gguf(GgufType::Q8_0),
        GGUFTensorType::Q4_K => Kind::Gguf(GgufType::Q4_K),
        GGUFTensorType::Q5_K => Kind::Gguf(GgufType::Q5_K),
        GGUFTensorType::Q6_K => Kind::Gguf(GgufType::Q6_K),
        GGUFTensorType::MXFP4 => Kind::Gguf(GgufType::MXFP4),
        other => return Err(other.name().to_owned()),
    })
}
