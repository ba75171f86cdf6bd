//! What a process has used, as Linux counts it.

use std::fs;

use anyhow::{Context, Result};

pub const MIB: f64 = (1 << 20) as f64;
const TICKS_PER_SECOND: f64 = 100.0;

pub fn cpu_seconds(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let (_, fields) = stat.rsplit_once(')').context("a malformed stat file")?;
    let user_and_system = fields.split_whitespace().skip(11).take(2);
    Ok(user_and_system.map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}

pub fn resident_bytes(process: u32) -> Result<f64> {
    status_bytes(process, "VmRSS:")
}

pub fn peak_resident_bytes(process: u32) -> Result<f64> {
    status_bytes(process, "VmHWM:")
}

fn status_bytes(process: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(line.context("a malformed status file")?.trim().parse::<f64>()? * 1024.0)
}
