//! Tensors, and the safetensors files that hold them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use crate::block::Real;
use crate::Result;

/// Row-major data, in one of three forms. The other two are empty.
#[derive(Clone, Default)]
pub struct Tensor {
    pub shape: Vec<usize>,
    /// A floating tensor's values.
    pub data: Vec<Real>,
    /// A bool mask's values.
    pub bools: Vec<bool>,
    /// Token ids.
    #[allow(dead_code)] // only a whole model is given any
    pub ids: Vec<i64>,
}

/// Tensors are found by PyTorch's names.
pub type Tensors = HashMap<String, Tensor>;

pub fn read(path: &Path) -> Result<Tensors> {
    let file = fs::read(path)?;
    let mut tensors = Tensors::new();
    for (name, view) in SafeTensors::deserialize(&file).map_err(|error| error.to_string())?.iter() {
        let (raw, mut t) = (view.data(), Tensor { shape: view.shape().to_vec(), ..Tensor::default() });
        match view.dtype() {
            Dtype::BF16 => t.data = decode(raw, |[low, high]| f32::from_le_bytes([0, 0, low, high]) as Real),
            Dtype::F16 => t.data = decode(raw, |bytes| from_float16(u16::from_le_bytes(bytes)) as Real),
            Dtype::F32 => t.data = decode(raw, |bytes| f32::from_le_bytes(bytes) as Real),
            Dtype::F64 => t.data = decode(raw, |bytes| f64::from_le_bytes(bytes) as Real),
            Dtype::BOOL => t.bools = decode(raw, |[byte]| byte != 0),
            Dtype::I64 => t.ids = decode(raw, i64::from_le_bytes),
            other => return Err(format!("{name} has dtype {other:?}").into()),
        }
        tensors.insert(name.to_string(), t);
    }
    Ok(tensors)
}

fn decode<T, const SIZE: usize>(raw: &[u8], element: impl Fn([u8; SIZE]) -> T) -> Vec<T> {
    raw.chunks_exact(SIZE).map(|bytes| element(bytes.try_into().unwrap())).collect()
}

fn from_float16(bits: u16) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> 10 & 31), f64::from(bits & 1023));
    let size = match exponent {
        0 => fraction * 2f64.powi(-24),
        1..=30 => (1024.0 + fraction) * 2f64.powi(exponent - 25),
        _ if fraction == 0.0 => f64::INFINITY,
        _ => f64::NAN,
    };
    size * (1.0 - 2.0 * f64::from(bits >> 15))
}

/// Answers a case in half precision with float32, which holds such values exactly.
#[allow(clippy::unnecessary_cast)] // Real may be either type
pub fn write(path: &Path, tensors: &Tensors, dtype: &str) -> Result<()> {
    let dtype = if dtype == "float64" { Dtype::F64 } else { Dtype::F32 };
    let encode = |t: &Tensor| -> Vec<u8> {
        match dtype {
            Dtype::F64 => t.data.iter().flat_map(|&value| (value as f64).to_le_bytes()).collect(),
            _ => t.data.iter().flat_map(|&value| (value as f32).to_le_bytes()).collect(),
        }
    };
    let encoded: Vec<_> = tensors.iter().map(|(name, t)| (name, t.shape.clone(), encode(t))).collect();
    let mut views = Vec::new();
    for (name, shape, raw) in &encoded {
        views.push((name, TensorView::new(dtype, shape.clone(), raw).map_err(|error| format!("{name}: {error}"))?));
    }
    Ok(fs::write(path, safetensors::serialize(views, None).map_err(|error| error.to_string())?)?)
}
