//! What a launch must know of a kernel, and a text form of that for the disk cache.

use super::{Class, Parameter, ParameterSource, PixelRange, TensorMap};
use crate::symbolic::{Decoder, Encoder, Expr};

const CLASSES: [Class; 4] = [Class::Predicate, Class::B16, Class::B32, Class::B64];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LaunchInterface {
    pub threads: usize,
    pub shared_bytes: usize,
    /// Whether its blocks loop over all the programs, however few blocks there are.
    pub persistent: bool,
    /// The blocks of a cluster.
    pub cluster: usize,
    /// The blocks to launch beyond one for each program, so that all clusters are whole.
    pub padding_blocks: Expr,
    pub parameters: Vec<Parameter>,
    /// The tensor maps, which are passed after the parameters.
    pub maps: Vec<TensorMap>,
}

impl LaunchInterface {
    /// Whether its cluster is larger than every GPU allows, so that the kernel must opt in.
    pub fn has_large_cluster(&self) -> bool {
        self.cluster > 8
    }

    /// A line of text that only this version of the compiler can read back. `None` if an expression has no
    /// text form.
    pub fn encode(&self) -> Option<String> {
        let mut encoder = Encoder::default();
        encoder.word(self.threads);
        encoder.word(self.shared_bytes);
        encoder.word(self.persistent);
        encoder.word(self.cluster);
        encoder.expr(&self.padding_blocks)?;
        encoder.list(&self.parameters, encode_parameter)?;
        encoder.list(&self.maps, encode_map)?;
        Some(encoder.finish())
    }

    /// `None` if the text is malformed.
    pub fn decode(text: &str) -> Option<LaunchInterface> {
        let mut decoder = Decoder::new(text);
        let interface = LaunchInterface {
            threads: decoder.value()?,
            shared_bytes: decoder.value()?,
            persistent: decoder.value()?,
            cluster: decoder.value()?,
            padding_blocks: decoder.expr()?,
            parameters: decoder.list(decode_parameter)?,
            maps: decoder.list(decode_map)?,
        };
        decoder.finish().map(|()| interface)
    }
}

fn encode_parameter(encoder: &mut Encoder, parameter: &Parameter) -> Option<()> {
    encoder.word(parameter.class.bits());
    let (keyword, index, expr) = match &parameter.source {
        ParameterSource::Pointer(tensor) => ("pointer", Some(tensor), None),
        ParameterSource::Scalar(position) => ("scalar", Some(position), None),
        ParameterSource::Index(expr) => ("index", None, Some(expr)),
        ParameterSource::Multiplier(divisor) => ("multiplier", None, Some(divisor)),
        ParameterSource::Shift(divisor) => ("shift", None, Some(divisor)),
        ParameterSource::EarlyRelease => ("early_release", None, None),
    };
    encoder.word(keyword);
    if let Some(index) = index {
        encoder.word(index);
    }
    expr.map_or(Some(()), |expr| encoder.expr(expr))
}

fn decode_parameter(decoder: &mut Decoder<'_>) -> Option<Parameter> {
    let bits: u32 = decoder.value()?;
    let class = CLASSES.into_iter().find(|class| class.bits() == bits)?;
    let source = match decoder.word()? {
        "pointer" => ParameterSource::Pointer(decoder.value()?),
        "scalar" => ParameterSource::Scalar(decoder.value()?),
        "index" => ParameterSource::Index(decoder.expr()?),
        "multiplier" => ParameterSource::Multiplier(decoder.expr()?),
        "shift" => ParameterSource::Shift(decoder.expr()?),
        "early_release" => ParameterSource::EarlyRelease,
        _ => return None,
    };
    Some(Parameter { source, class })
}

fn encode_map(encoder: &mut Encoder, map: &TensorMap) -> Option<()> {
    let encode_index = |encoder: &mut Encoder, index: &usize| {
        encoder.word(index);
        Some(())
    };
    encoder.word(map.pointer);
    encoder.list(&map.sizes, encode_index)?;
    encoder.list(&map.strides, encode_index)?;
    encoder.word(map.data_type());
    encoder.word(map.columns);
    encoder.word(map.rows);
    encoder.word(map.l2_promotion);
    encoder.list(map.bounding_box.as_slice().as_flattened(), |encoder, range| {
        encoder.word(range.lower_corner);
        encoder.word(range.upper_corner);
        encoder.word(range.step);
        Some(())
    })
}

fn decode_map(decoder: &mut Decoder<'_>) -> Option<TensorMap> {
    let decode_range = |decoder: &mut Decoder<'_>| {
        Some(PixelRange {
            lower_corner: decoder.value()?,
            upper_corner: decoder.value()?,
            step: decoder.value()?,
        })
    };
    Some(TensorMap {
        pointer: decoder.value()?,
        sizes: decoder.list(Decoder::value)?,
        strides: decoder.list(Decoder::value)?,
        dtype: decoder
            .value()
            .and_then(|code: u32| TensorMap::TYPES.into_iter().find(|known| known.1 == code))?
            .0,
        columns: decoder.value()?,
        rows: decoder.value()?,
        l2_promotion: decoder.value()?,
        bounding_box: decoder.list(decode_range)?.try_into().ok(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::symbolic::Var;

    fn example() -> LaunchInterface {
        let [rows, columns] = [0, 3].map(|index| Expr::symbol(Var::Argument(index), 1, 1 << 40));
        let tiles = rows.ceil_div(128);
        let sources = [
            ParameterSource::Pointer(2),
            ParameterSource::Scalar(5),
            ParameterSource::Index(&tiles * &columns - 7),
            ParameterSource::Multiplier(tiles.minimum(8)),
            ParameterSource::Shift(tiles.maximum(&columns)),
            ParameterSource::EarlyRelease,
        ];
        let parameters = sources.into_iter().zip(CLASSES.into_iter().cycle());
        LaunchInterface {
            threads: 384,
            shared_bytes: 200_000,
            persistent: true,
            cluster: 2,
            padding_blocks: tiles.modulo(2) * columns,
            parameters: parameters.map(|(source, class)| Parameter { source, class }).collect(),
            maps: vec![TensorMap {
                pointer: 0,
                sizes: vec![2, 3],
                strides: vec![4],
                dtype: crate::element::DType::F32,
                columns: 64,
                rows: 1,
                l2_promotion: 5,
                bounding_box: Some([PixelRange { lower_corner: -1, upper_corner: 2, step: 3 }; 2]),
            }],
        }
    }

    #[test]
    fn an_interface_is_read_back_as_it_was() {
        assert_eq!(LaunchInterface::decode(&example().encode().unwrap()), Some(example()));
    }

    #[test]
    fn malformed_text_is_refused() {
        let text = example().encode().unwrap();
        let words: Vec<_> = text.split(' ').collect();
        for place in 0..words.len() {
            assert_eq!(LaunchInterface::decode(&words[..place].join(" ")), None);
            for word in ["nonsense", "99999999999999999999", "1 1 1 1 x"] {
                let mut altered = words.clone();
                altered[place] = word;
                assert_eq!(LaunchInterface::decode(&altered.join(" ")), None, "{altered:?}");
            }
        }
        assert_eq!(LaunchInterface::decode(&format!("{text} 0")), None);
    }
}
