//! This program answers torchparity's cases. Put your own block in block.rs, then run:
//!
//!     cargo build --release && torchparity review -- target/release/adapter

mod block;
mod tensors;

use std::error::Error;
use std::path::Path;
use std::{env, fmt, fs, panic};

use serde::Deserialize;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The arguments of PyTorch's constructor, and how the layer is called.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)] // a further key asks for a variant, which must not be ignored
pub struct Config {
    pub protocol: u32,
    /// "encoder" or "decoder".
    pub layer: String,
    pub d_model: usize,
    pub nhead: usize,
    pub dim_feedforward: usize,
    /// "relu" or "gelu".
    pub activation: String,
    pub layer_norm_eps: f64,
    pub norm_first: bool,
    pub batch_first: bool,
    pub bias: bool,
    pub dropout: f64,
    pub training: bool,
    /// Only a hint: the mask itself is among the inputs.
    pub causal: bool,
    /// "float32" or "float64"; "bfloat16" or "float16" only if --set asks.
    pub dtype: String,
}

/// The error for a case that does not apply to your block. It says why.
#[derive(Debug)]
pub struct Skip(pub String);

impl Error for Skip {}

impl fmt::Display for Skip {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

fn main() -> Result<()> {
    let folder = env::args_os().nth(1).ok_or("this program is run by: torchparity review -- PROGRAM")?;
    let mut cases = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    cases.sort();
    for case in cases.iter().filter(|path| path.is_dir()) {
        // A panic fails this case alone.
        let (file, text) = match panic::catch_unwind(|| answer(case)) {
            Ok(Ok(())) => continue,
            Ok(Err(error)) if error.is::<Skip>() => ("skip.txt", error.to_string()),
            Ok(Err(error)) => ("error.txt", error.to_string()),
            Err(cause) => {
                let said = cause.downcast_ref::<String>().map(String::as_str);
                ("error.txt", format!("panic: {}", said.or(cause.downcast_ref::<&str>().copied()).unwrap_or("")))
            }
        };
        fs::write(case.join(file), text)?;
    }
    Ok(())
}

/// Runs one case and writes its outputs.
///
/// With --against, a case has "layer": "reference", and is skipped here. To port that model, read its config
/// from the key "reference" into a struct of your own. Weights and inputs then have the model's own names and
/// conventions: its attention_mask is 1 for a token to keep. Answer its logits or last hidden state as "output".
/// Any other tensors, under any names, are matched with the model's by value.
fn answer(case: &Path) -> Result<()> {
    let config: Config =
        serde_json::from_slice(&fs::read(case.join("config.json"))?).map_err(|error| Skip(error.to_string()))?;
    if config.protocol != 1 {
        return Err(format!("this adapter speaks protocol 1, and the case is in {}", config.protocol).into());
    }
    if size_of::<block::Real>() == 4 && config.dtype == "float64" {
        return Err(Skip("this block computes in float32 only".into()).into());
    }
    let weights = tensors::read(&case.join("weights.safetensors"))?;
    let inputs = tensors::read(&case.join("inputs.safetensors"))?;
    let outputs = block::forward(&config, &weights, &inputs)?;
    tensors::write(&case.join("outputs.safetensors"), &outputs, &config.dtype)
}
