//! The server's global variables, and the settings among them that stop us from following the binlog.

use std::collections::HashMap;

use anyhow::Result;

use super::gtid::GtidSet;
use super::server::Server;
use super::session::{CLIENT_ZONE, binlog_off};
use crate::fault::Fault;

const REPLICATION_VARIABLES: &str = "SHOW GLOBAL VARIABLES \
    WHERE Variable_name LIKE '%binlog%' OR Variable_name LIKE 'gtid%' \
    OR Variable_name IN ('log_bin', 'log_slave_updates', 'log_replica_updates', 'lower_case_table_names', 'time_zone', \
    'innodb_flush_log_at_trx_commit')";

pub struct Variables {
    values: HashMap<String, String>,
    is_at_utc: bool,
}

impl Server {
    pub async fn variables(&self) -> Result<Variables> {
        let mut session = self.pool.session().await?;
        let pairs: Vec<(String, Option<String>)> = session.query(REPLICATION_VARIABLES).await?;
        let mut values: HashMap<_, _> =
            pairs.into_iter().map(|(name, value)| (name, value.unwrap_or_default())).collect();
        // SHOW VARIABLES cuts a long value short.
        for name in ["gtid_executed", "gtid_purged", "gtid_binlog_pos"] {
            if let Some(value) = values.get_mut(name) {
                *value = session.one::<Option<String>>(&format!("SELECT @@global.{name}")).await?.unwrap_or_default();
            }
        }
        // One day of each month, because some zones are at UTC only in winter.
        let days = (0..12).map(|months| format!("(UTC_TIMESTAMP() - INTERVAL {months} MONTH)"));
        let checks: Vec<_> = days.map(|day| format!("CONVERT_TZ({day}, '+00:00', {CLIENT_ZONE}) <=> {day}")).collect();
        let is_at_utc = session.one(&format!("SELECT {}", checks.join(" AND "))).await?;
        Ok(Variables { values, is_at_utc })
    }
}

impl Variables {
    /// Empty for a variable that this server does not have.
    pub fn get(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    /// Whether a new client's time zone is at UTC all the year round.
    pub fn is_at_utc(&self) -> bool {
        self.is_at_utc
    }

    pub fn has_gtids(&self) -> bool {
        self.get("gtid_mode") == "ON" || self.values.contains_key("gtid_binlog_pos")
    }

    pub fn executed_gtids(&self) -> Result<GtidSet> {
        [self.get("gtid_executed"), self.get("gtid_binlog_pos")].join(",").parse()
    }

    pub fn purged_gtids(&self) -> Result<GtidSet> {
        self.get("gtid_purged").parse()
    }

    pub fn retention_seconds(&self) -> Option<u64> {
        self.get("binlog_expire_logs_seconds").parse().ok().filter(|&seconds| seconds > 0)
    }

    /// The statement that changes a variable, for good where the server can.
    pub fn set(&self, name: &str, value: &str) -> String {
        format!(
            "SET {} {name} = {value}",
            if self.values.contains_key("gtid_binlog_pos") { "GLOBAL" } else { "PERSIST" }
        )
    }

    /// The settings under which the log cannot be followed.
    pub fn faults(&self) -> Vec<Fault> {
        let format = self.get("binlog_format");
        let mut faults = Vec::new();
        if self.get("log_bin") != "ON" {
            faults.push(binlog_off());
        }
        if format != "ROW" {
            faults.push(Fault::new(format!("binlog_format is {format}, not ROW"), self.set("binlog_format", "'ROW'")));
        }
        if self.get("binlog_order_commits") == "OFF" && !self.has_gtids() {
            let cause = "binlog_order_commits is OFF and there are no GTIDs, so a copy cannot tell what it has seen";
            faults.push(Fault::new(cause, self.set("binlog_order_commits", "ON")));
        }
        faults
    }
}
