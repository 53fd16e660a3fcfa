//! PyTorch's nn.TransformerEncoderLayer and nn.TransformerDecoderLayer, written out.

use crate::tensors::{Tensor, Tensors};
use crate::{Config, Result, Skip};

/// The type that the block computes in. With f32 here, the float64 cases are skipped.
pub type Real = f64;

/// The part to replace: call your own block here, and return `Skip` for what it does not do.
///
/// Only "output" is needed. To hand over more, insert them under their stages' names, as `record` does:
/// each shows more exactly where a difference starts.
pub fn forward(config: &Config, weights: &Tensors, inputs: &Tensors) -> Result<Tensors> {
    if config.activation != "relu" && config.activation != "gelu" {
        return Err(Skip(format!("no {} activation", config.activation)).into());
    }
    let mut block = Block { config, weights, inputs, stages: Tensors::new() };
    let output = match config.layer.as_str() {
        "encoder" => {
            let x = block.residual(1, &inputs["src"], |block, x| block.attention("self_attn", "src", x, x));
            block.residual(2, &x, Block::feed_forward)
        }
        "decoder" => {
            let memory = &inputs["memory"];
            let x = block.residual(1, &inputs["tgt"], |block, x| block.attention("self_attn", "tgt", x, x));
            let x = block.residual(2, &x, |block, x| block.attention("multihead_attn", "memory", x, memory));
            block.residual(3, &x, Block::feed_forward)
        }
        other => return Err(Skip(format!("no {other} layer")).into()),
    };
    block.stages.insert("output".into(), output);
    Ok(block.stages)
}

/// Turns one of PyTorch's masks into a keep-mask, and what to add to the scores that it keeps.
///
/// PyTorch's true hides a key, and so does its -inf. A block that takes only a keep-mask should skip a case in
/// which anything is added. A mask that is absent becomes one element that keeps all.
fn keep_mask(mask: Option<&Tensor>) -> (Vec<bool>, Vec<Real>) {
    match mask {
        None => (vec![true], vec![0.0]),
        Some(mask) if mask.data.is_empty() => mask.bools.iter().map(|&hidden| (!hidden, 0.0)).unzip(),
        Some(mask) => mask.data.iter().map(|&x| if x == Real::NEG_INFINITY { (false, 0.0) } else { (true, x) }).unzip(),
    }
}

struct Block<'a> {
    config: &'a Config,
    weights: &'a Tensors,
    inputs: &'a Tensors,
    stages: Tensors,
}

impl Block<'_> {
    fn record(&mut self, stage: &str, value: Tensor) -> Tensor {
        self.stages.insert(stage.into(), value.clone());
        value
    }

    /// Adds a branch to x, with norm n before the branch or after the sum.
    fn residual(&mut self, n: usize, x: &Tensor, branch: impl Fn(&mut Self, &Tensor) -> Tensor) -> Tensor {
        let norm = format!("norm{n}");
        let input = if self.config.norm_first { self.norm(&norm, x) } else { x.clone() };
        let mut sum = branch(self, &input);
        self.dropout(&format!("dropout{n}"), &mut sum.data, 0);
        sum.data.iter_mut().zip(&x.data).for_each(|(sum, x)| *sum += x);
        if self.config.norm_first {
            return sum;
        }
        self.norm(&norm, &sum)
    }

    fn norm(&mut self, name: &str, x: &Tensor) -> Tensor {
        let (gain, bias) = (&self.weights[&format!("{name}.weight")], self.weights.get(&format!("{name}.bias")));
        let (d, mut y) = (self.config.d_model, x.clone());
        for row in y.data.chunks_mut(d) {
            let mean = row.iter().sum::<Real>() / d as Real;
            let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<Real>() / d as Real;
            let deviation = (variance + self.config.layer_norm_eps as Real).sqrt();
            for (i, x) in row.iter_mut().enumerate() {
                *x = (*x - mean) / deviation * gain.data[i] + bias.map_or(0.0, |bias| bias.data[i]);
            }
        }
        self.record(name, y)
    }

    fn feed_forward(&mut self, x: &Tensor) -> Tensor {
        let activation: fn(Real) -> Real = if self.config.activation == "gelu" { gelu } else { |x| x.max(0.0) };
        let mut hidden = self.linear("linear1.", x, 0, self.config.dim_feedforward);
        hidden.data.iter_mut().for_each(|x| *x = activation(*x));
        self.dropout("dropout", &mut hidden.data, 0);
        self.record("linear2", self.linear("linear2.", &hidden, 0, self.config.d_model))
    }

    /// Takes its queries from x, and its keys and values from source. `masks` begins its masks' names.
    fn attention(&mut self, name: &str, masks: &str, x: &Tensor, source: &Tensor) -> Tensor {
        let &Config { d_model: d, nhead: heads, batch_first, .. } = self.config;
        let in_proj = format!("{name}.in_proj_");
        let q = self.linear(&in_proj, x, 0, d);
        let k = self.linear(&in_proj, source, d, d);
        let v = self.linear(&in_proj, source, 2 * d, d);
        let mask = keep_mask(self.inputs.get(&format!("{masks}_mask")));
        let padding = keep_mask(self.inputs.get(&format!("{masks}_key_padding_mask")));

        let (width, time) = (d / heads, usize::from(batch_first));
        let (batch, queries, keys) = (x.shape[1 - time], x.shape[time], source.shape[time]);
        let head = |length: usize, n: usize, position: usize, h: usize| {
            let row = if batch_first { n * length + position } else { position * batch + n };
            row * d + h * width..row * d + (h + 1) * width
        };

        let (mut context, mut scores) = (like(x, d), vec![0.0; keys]);
        for (n, h) in (0..batch).flat_map(|n| (0..heads).map(move |h| (n, h))) {
            for i in 0..queries {
                let row = ((n * heads + h) * queries + i) * keys; // in a (batch, heads, queries, keys) tensor
                for (j, score) in scores.iter_mut().enumerate() {
                    *score =
                        dot(&q.data[head(queries, n, i, h)], &k.data[head(keys, n, j, h)]) / (width as Real).sqrt();
                }
                // A 2-D mask repeats for each example and head.
                for ((keep, added), offset) in [(&mask, row), (&padding, n * keys)] {
                    let repeated = |offset| keep[offset..].iter().zip(&added[offset..]).cycle();
                    for (score, (&keep, added)) in scores.iter_mut().zip(repeated(offset % keep.len())) {
                        *score = if keep { *score + added } else { Real::NEG_INFINITY };
                    }
                }
                softmax(&mut scores);
                self.dropout(name, &mut scores, row);
                let sum = &mut context.data[head(queries, n, i, h)];
                for (j, weight) in scores.iter().enumerate() {
                    sum.iter_mut().zip(&v.data[head(keys, n, j, h)]).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        }
        self.record(name, self.linear(&format!("{name}.out_proj."), &context, 0, d))
    }

    /// Applies `count` rows of a weight, from row `first` on. PyTorch stores a weight as (out, in).
    fn linear(&self, prefix: &str, x: &Tensor, first: usize, count: usize) -> Tensor {
        let (weight, bias) = (&self.weights[&format!("{prefix}weight")], self.weights.get(&format!("{prefix}bias")));
        let (features, mut y) = (weight.shape[1], like(x, count));
        for (x, y) in x.data.chunks(features).zip(y.data.chunks_mut(count)) {
            for (out, y) in (first..).zip(y) {
                *y = dot(x, &weight.data[out * features..][..features]) + bias.map_or(0.0, |bias| bias.data[out]);
            }
        }
        y
    }

    /// Applies the mask that PyTorch drew at a site, from an offset into it. There is one only in training.
    fn dropout(&self, site: &str, values: &mut [Real], offset: usize) {
        let Some(keep) = self.inputs.get(&format!("keep.{site}")) else { return };
        for (value, &kept) in values.iter_mut().zip(&keep.bools[offset..]) {
            *value = if kept { *value / (1.0 - self.config.dropout) as Real } else { 0.0 };
        }
    }
}

fn softmax(scores: &mut [Real]) {
    let top = scores.iter().copied().fold(Real::NEG_INFINITY, Real::max);
    if top == Real::NEG_INFINITY {
        return scores.fill(0.0); // every key is hidden
    }
    scores.iter_mut().for_each(|score| *score = (*score - top).exp());
    let sum: Real = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= sum);
}

#[allow(clippy::unnecessary_cast)] // Real may be either type
fn gelu(x: Real) -> Real {
    // Rust's own erf is not stable yet, so this is the one in the C library that Rust already links.
    extern "C" {
        fn erf(x: f64) -> f64;
    }
    x * (1.0 + unsafe { erf(x as f64 / std::f64::consts::SQRT_2) }) as Real / 2.0
}

fn dot(a: &[Real], b: &[Real]) -> Real {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Zeros with x's batch and length, and the given number of features.
fn like(x: &Tensor, features: usize) -> Tensor {
    let shape = vec![x.shape[0], x.shape[1], features];
    Tensor { data: vec![0.0; shape.iter().product()], shape, ..Tensor::default() }
}
