//! The external versions that writes carry: microseconds of the writer's clock, made to rise.
//!
//! They are given out only while the lease is in force, and only below its ceiling. The next holder of the lease starts
//! above that ceiling, so a request that a dead or frozen process built can never replace a later write.

use std::time::Instant;

use super::{Engine, Now};

/// Lower versions were not made from a clock, so their documents are not ours.
pub const LEAST_VERSION: u64 = 1 << 50;
/// A request uses two versions. The third is for editing a document without outranking the next request.
const STEP: u64 = 3;

pub struct Versions {
    last: u64,
    lease: Lease,
}

enum Lease {
    NotHeld,
    Held { ceiling: u64, until: Instant },
}

impl Versions {
    pub fn new(last: u64) -> Self {
        Self { last, lease: Lease::NotHeld }
    }

    pub fn last(&self) -> u64 {
        self.last
    }

    pub fn pass(&mut self, version: u64) {
        self.last = self.last.max(version);
    }

    fn present(&self, now: Now) -> u64 {
        now.wall_clock.max(LEAST_VERSION).max(self.last + 1)
    }
}

impl Engine {
    /// A version above all earlier ones and above `above`. None while the lease or the stored horizon forbids writing.
    pub fn next_version(&mut self, above: u64) -> Option<u64> {
        self.stream.is_within_horizon(&self.stream.position.point).then_some(())?;
        self.versions.pass(above);
        let version = self.versions.present(self.now);
        match self.versions.lease {
            Lease::Held { ceiling, until } if self.now.instant < until && version + STEP <= ceiling => {
                self.versions.last = version + STEP - 1;
                Some(version)
            }
            _ => {
                self.wake.lease = true;
                None
            }
        }
    }

    /// About what the next version will be. It needs no lease.
    pub fn present_version(&self) -> u64 {
        self.versions.present(self.now)
    }

    pub fn lease_renewed(&mut self, ceiling: u64, until: Instant) {
        self.versions.lease = Lease::Held { ceiling, until };
        (self.wake.writer, self.wake.waiters) = (true, true);
    }

    /// Nothing more is written. Returns the highest version that may have been used.
    pub fn lease_ended(&mut self) -> u64 {
        self.versions.lease = Lease::NotHeld;
        self.versions.last
    }
}
