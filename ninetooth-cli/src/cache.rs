//! `ninetooth cache`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ninetooth::{Cache, Tuned, Usage};

use crate::files::{Output, read_json};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show the tuned and imported configs
    List,
    /// Remove all that ninetooth wrote there, and nothing else
    Clear,
    /// Write the configs to a bundle, for other machines to import
    Export {
        #[arg(value_name = "BUNDLE.json")]
        bundle: PathBuf,
    },
    /// Add the configs of a bundle
    Import {
        #[arg(value_name = "BUNDLE.json")]
        bundle: PathBuf,
    },
}

pub fn main(action: &Action, out: &mut dyn Write) -> Result<()> {
    let cache = Cache::from_env()?;
    match action {
        Action::List => {
            for Tuned { kernel, tensors, config, nanoseconds, device, .. } in cache.configs()? {
                let time = nanoseconds
                    .map_or(String::new(), |time| format!(" in {:.1} us", time as f64 / 1e3));
                let line = format!("{kernel}({}): {config}{time}, on {device}", tensors.join(", "));
                writeln!(out, "{}", line.escape_debug())?;
            }
            writeln!(out, "{}", summary(&cache)?)?;
        }
        Action::Clear => writeln!(out, "removed {}", amount(cache.clear()?))?,
        Action::Export { bundle } => {
            let text = cache.export()?;
            Output::new(bundle)?.write(|file| Ok(file.write_all(text.as_bytes())?))?;
            eprintln!("exported {} config(s)", cache.configs()?.len());
        }
        Action::Import { bundle } => {
            let text = read_json::<serde_json::Value>(bundle)?.to_string();
            let count = cache
                .import(&text)
                .with_context(|| format!("cannot import {}", bundle.display()))?;
            writeln!(out, "imported {count} config(s)")?;
        }
    }
    Ok(())
}

pub fn summary(cache: &Cache) -> Result<String> {
    let Some(folder) = cache.folder() else { return Ok("cache: none".to_owned()) };
    Ok(format!("cache: {}, with {}", folder.display(), amount(cache.usage()?)))
}

fn amount(Usage { files, bytes, .. }: Usage) -> String {
    format!("{files} file(s) of {:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
