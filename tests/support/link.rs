//! Which of binlog2es's two replica links a test uses. They log in through different code, so both need testing.

use super::setting;

/// The tests of these modules are divided between the two links.
const DIVIDED: [&str; 3] = ["faults::", "kills::", "standby::"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Link {
    /// The default on loopback.
    Plain,
    /// The default for a remote server.
    Tls,
}

impl Link {
    /// TLS for odd numbers, unless `TEST_LINK` names a link.
    pub fn for_seed(seed: u64) -> Self {
        match setting("TEST_LINK").as_deref() {
            None if seed % 2 == 1 => Self::Tls,
            None | Some("plain") => Self::Plain,
            Some("tls") => Self::Tls,
            Some(other) => panic!("TEST_LINK is {other:?}. Set it to plain or tls"),
        }
    }

    /// The test's name is its seed. The test runner gives that name to the test's thread.
    pub fn for_this_test() -> Self {
        match std::thread::current().name() {
            Some(test) if DIVIDED.iter().any(|module| test.starts_with(module)) => {
                Self::for_seed(test.bytes().map(u64::from).sum())
            }
            _ => Self::Plain,
        }
    }

    /// A URL that has parameters already keeps them.
    pub fn apply(self, mysql_url: &str) -> String {
        let parameter = if self == Self::Tls && !mysql_url.contains('?') { "?ssl-mode=REQUIRED" } else { "" };
        format!("{mysql_url}{parameter}")
    }
}
