//! Launches the norm that follows an all-reduce.

use unisono_bootstrap::Result;
use unisono_numeric::norm::{Norm, ROW_UNIT};
use unisono_plan::Call;

use super::{Target, arithmetic};
use crate::{compiler::kernels::block_threads, layout};

/// More blocks than fit on a multiprocessor at once, so that all end together.
const BLOCKS_ON_A_MULTIPROCESSOR: u32 = 16;

pub fn launch(target: &Target, call: &Call, norm: &Norm) -> Result<()> {
    let (gpu, quantized) = (&target.launcher.gpu, norm.quantized);
    let args = layout::Norm {
        output: call.output,
        residual: norm.residual,
        weight: norm.weight,
        quantized: quantized.map_or(0, |quantized| quantized.address),
        scales: quantized.map_or(0, |quantized| quantized.scales),
        rows: (call.signature.count / norm.row_len as u64) as u32,
        row_len: norm.row_len as u32,
        epsilon: f32::from_bits(norm.epsilon),
        weight_bias: f32::from_bits(norm.weight_bias),
        format: arithmetic::format(call.signature.dtype) as u32,
        scales_rows: quantized.is_some_and(|quantized| quantized.per_row).into(),
    };
    let usual = BLOCKS_ON_A_MULTIPROCESSOR * gpu.info().multiprocessors;
    let blocks = args.rows.min(target.launcher.placement.block_limit.unwrap_or(usual));
    let lanes = (norm.row_len / ROW_UNIT).div_ceil(layout::HELD_PIECES as usize) as u32;
    let threads = lanes.next_multiple_of(gpu.info().wave).min(block_threads(gpu));
    target.launch(target.launcher.kernels.norm, (blocks, threads), &args)
}
