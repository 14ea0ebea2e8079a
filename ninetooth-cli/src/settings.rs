//! The scalar settings of an operator: its defaults, overridden by `--set`.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ninetooth::Number;
use ninetooth::ops::{Attention, Conv, Conv1d, GgufType, PagedAttention, Pool, Sampling};

pub struct Settings(Vec<(&'static str, String)>);

impl Settings {
    /// Each of `given` is `name=value`.
    pub fn new(defaults: &[(&'static str, &str)], given: &[String]) -> Result<Settings> {
        let mut values: Vec<_> =
            defaults.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        for setting in given {
            let (name, value) = setting
                .split_once('=')
                .with_context(|| format!("--set takes name=value, not {setting:?}"))?;
            let Some(slot) = values.iter_mut().find(|(known, _)| *known == name.trim()) else {
                let names: Vec<_> = defaults.iter().map(|(name, _)| *name).collect();
                bail!(
                    "there is no setting {name:?}: it has {}",
                    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
                );
            };
            slot.1 = value.trim().to_owned();
        }
        Ok(Settings(values))
    }

    pub fn text(&self, name: &str) -> &str {
        self.0.iter().find(|(known, _)| *known == name).map_or("", |(_, value)| value)
    }

    pub fn get<T: FromStr<Err: std::fmt::Display>>(&self, name: &str) -> Result<T> {
        self.text(name)
            .parse()
            .map_err(|error| anyhow!("`{name}` cannot be {:?}: {error}", self.text(name)))
    }

    /// The nearest `T`. For an integer type it must be whole or infinite, and it saturates.
    pub fn element<T: Number>(&self, name: &str) -> Result<T> {
        let value: f64 = self.get(name)?;
        if T::DTYPE.is_float() {
            return Ok(T::from_f64(value));
        }
        ensure!(
            value.trunc() == value,
            "`{name}` cannot be {value} for {}: pass --dtype f64 to compute in floats",
            T::DTYPE
        );
        // An `f64` does not hold every 64-bit integer.
        let whole = self.get::<i128>(name).unwrap_or(value as i128);
        let values = 1i128 << (8 * T::DTYPE.size());
        let least = T::from_f64(f64::NEG_INFINITY).to_f64() as i128;
        let greatest = least + values - 1;
        Ok(T::from_raw(whole.clamp(least, greatest) as u64))
    }

    /// `dim`, where `all` is `None`.
    pub fn dim(&self) -> Result<Option<isize>> {
        let all = ["all", "none"].iter().any(|word| self.text("dim").eq_ignore_ascii_case(word));
        (!all).then(|| self.get("dim")).transpose()
    }

    pub fn pool(&self) -> Result<Pool> {
        let size = self.pair("kernel_size")?;
        let stride = if self.text("stride") == "kernel_size" { size } else { self.pair("stride")? };
        let pool = Pool::new(size).stride(stride).padding(self.pair("padding")?);
        Ok(pool.dilation(self.pair("dilation")?).ceil_mode(self.get("ceil_mode")?))
    }

    pub fn attention(&self) -> Result<Attention> {
        let usual = Attention::default();
        Ok(if self.text("scale") == "1/sqrt(dim)" {
            usual
        } else {
            usual.scale(self.get("scale")?)
        })
    }

    pub fn paged_attention(&self) -> Result<PagedAttention> {
        let mut settings = PagedAttention::default();
        if self.text("scale") != "1/sqrt(dim)" {
            settings = settings.scale(self.get("scale")?);
        }
        if self.text("window") != "none" {
            settings = settings.window(self.get("window")?);
        }
        if self.text("soft_cap") != "none" {
            settings = settings.soft_cap(self.get("soft_cap")?);
        }
        Ok(settings)
    }

    pub fn sampling(&self) -> Result<Sampling> {
        let sampling = Sampling::default().temperature(self.get("temperature")?);
        Ok(sampling.top_k(self.get("top_k")?).top_p(self.get("top_p")?).min_p(self.get("min_p")?))
    }

    pub fn gguf_type(&self) -> Result<GgufType> {
        use GgufType::*;
        self.one_of("type", &[Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4])
    }

    /// The variant that a setting names, in any case.
    pub fn one_of<V: Copy + std::fmt::Debug>(&self, name: &str, variants: &[V]) -> Result<V> {
        let text = self.text(name);
        let named =
            variants.iter().find(|variant| format!("{variant:?}").eq_ignore_ascii_case(text));
        named
            .copied()
            .with_context(|| format!("`{name}` cannot be {text:?}: it is one of {variants:?}"))
    }

    pub fn conv(&self) -> Result<Conv> {
        let conv = Conv::default().stride(self.pair("stride")?).padding(self.pair("padding")?);
        Ok(conv.dilation(self.pair("dilation")?).groups(self.get("groups")?))
    }

    pub fn conv1d(&self) -> Result<Conv1d> {
        let conv = Conv1d::default().stride(self.get("stride")?).padding(self.get("padding")?);
        Ok(conv.dilation(self.get("dilation")?).groups(self.get("groups")?))
    }

    /// One number for both dimensions, or one for each.
    pub fn pair(&self, name: &str) -> Result<[u16; 2]> {
        let parts = self.text(name).trim_matches(['(', ')', '[', ']']).split([',', 'x']);
        match parts.map(|part| part.trim().parse()).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[both]) => Ok([both; 2]),
            Ok(&[height, width]) => Ok([height, width]),
            _ => bail!(
                "`{name}` cannot be {:?}: it is one or two numbers up to 65535, such as 3 or 3,2",
                self.text(name)
            ),
        }
    }
}
