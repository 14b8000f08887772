//! A MySQL primary and its replica, with GTIDs, behind the proxy through which binlog2es connects.

use std::fs;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;
use test_support::process::copy_folder;
use test_support::proxy::TcpProxy;
use test_support::{MySqlOptions, MySqlServer};

use crate::await_condition;
use crate::writer::Primary;

pub struct Databases {
    pub link: TcpProxy,
    pub for_writer: Primary,
    pub primary: MySqlServer,
    replica: MySqlServer,
}

impl Databases {
    pub fn start() -> Self {
        let primary = MySqlOptions::default().gtids(true).start();
        let replica = primary.start_replica(&[]);
        let (link, for_writer) = (TcpProxy::start(&primary.url), Arc::new(Mutex::new((*primary).clone())));
        Self { link, for_writer, primary, replica }
    }

    /// `stop` is a clean shutdown or a kill.
    pub fn restart_primary(&mut self, stop: fn(&mut MySqlServer)) {
        stop(&mut self.primary);
        self.primary.start();
        // The replica would wait a minute before it connects again.
        self.replica.sql("STOP REPLICA; START REPLICA");
    }

    /// The replica is promoted with every commit, and the old primary becomes its replica. binlog2es is cut off for
    /// `outage` first, so it must find its place in the middle of the new primary's binlog.
    pub fn fail_over_and_rejoin(&mut self, outage: Duration, kill_primary: bool) {
        self.link.play_dead();
        sleep(outage);
        self.promote_replica(|databases| {
            if kill_primary {
                databases.primary.kill();
            }
        });
        if kill_primary {
            self.replica.start();
        }
        self.replica.replicate_from(&self.primary);
    }

    /// `commit` runs after replication has stopped, so what it commits is lost with the primary. The old primary then
    /// cannot rejoin, and a clone of the new one replaces it.
    pub fn fail_over_and_replace(&mut self, commit: impl FnOnce()) {
        self.promote_replica(|Self { primary, replica, .. }| {
            commit();
            primary.kill();
            replica.stop();
            fs::remove_dir_all(primary.data()).unwrap();
            copy_folder(&replica.data(), &primary.data());
            // The clone then makes its own server_uuid.
            let _ = fs::remove_file(primary.data().join("auto.cnf"));
            replica.start();
        });
        self.replica.start();
        self.replica.replicate_from(&self.primary);
    }

    /// Pauses the writer, lets the replica catch up, ends replication, calls `before_switch`, and swaps the roles.
    fn promote_replica(&mut self, before_switch: impl FnOnce(&mut Self)) {
        let for_writer = self.for_writer.clone();
        let mut for_writer = for_writer.lock();
        await_condition("the replica to catch up", || self.replica.gtids() == self.primary.gtids());
        self.replica.sql("STOP REPLICA; RESET REPLICA ALL");
        before_switch(self);
        std::mem::swap(&mut self.primary, &mut self.replica);
        self.link.switch_to(&self.primary.url);
        *for_writer = (*self.primary).clone();
    }
}
