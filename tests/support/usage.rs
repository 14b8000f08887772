//! What a process has used so far, as Linux reports it.

use std::fs;
use std::time::Duration;

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_mib: f64,
    pub peak_mib: f64,
    pub open_files: usize,
}

impl Usage {
    /// None once the process has exited, and on a system without `/proc`.
    pub fn of(pid: u32) -> Option<Self> {
        const TICK: Duration = Duration::from_millis(10);
        let [stat, status] = ["stat", "status"].map(|file| fs::read_to_string(format!("/proc/{pid}/{file}")).ok());
        let (stat, status) = (stat?, status?);
        let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        let mib = |name| Some(status.split_once(name)?.1.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0);
        Some(Self {
            cpu: TICK * user_and_system.map(|ticks| ticks.parse::<u32>().ok()).sum::<Option<u32>>()?,
            resident_mib: mib("VmRSS:")?,
            peak_mib: mib("VmHWM:")?,
            open_files: fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count(),
        })
    }
}
