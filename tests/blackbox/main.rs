//! The real binary against real servers. It is one test program because linking is slow. See docs/testing.md.

mod all_clear;
mod cascades;
mod charsets;
mod copy;
mod cut_over;
mod date_formats;
mod faults;
mod following;
mod host;
mod keys;
mod kills;
mod mariadb;
mod operator;
mod oracle;
mod random;
mod refusals;
mod reindex;
mod replay;
mod rules;
mod scenario;
mod schema;
mod sessions;
mod shards;
mod shared_index;
mod single_writer;
mod standby;
mod time_zones;
mod tls;
mod transactions;
mod upgrade;
mod values;
mod verify;
mod wait;

use test_support as support;
mod scopes;
mod zone_required;
