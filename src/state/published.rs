//! The copy of the store that goes out with the lease, from which a standby carries on.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{
    CHECKPOINT, Cleanup, FORMAT, HOLDER, HORIZON, LAYOUT, LETTER, RULES, Records, RulesRecord, Store, VERSION, VIEW,
};

/// It is sent with every renewal, and some clusters take no more than 1 MB a request.
const MOST_BYTES: usize = 256 << 10;

impl Store {
    /// None without a checkpoint, or if there are so many tables that it cannot be made to fit.
    pub fn export(&self) -> Option<String> {
        let is_local = |name: &str| name == HOLDER || name == HORIZON || name.starts_with(LAYOUT);
        let mut records = Records::new();
        records.extend(
            self.records.lock().iter().filter(|(name, _)| !is_local(name)).map(|(k, v)| (k.clone(), v.clone())),
        );
        records.get(CHECKPOINT)?;
        // A reason can quote a row, and other pipelines' accounts can read the lease.
        let letters = records.iter_mut().filter(|(name, _)| name.starts_with(LETTER));
        letters
            .filter_map(|(_, letter)| letter.get_mut("reason"))
            .for_each(|reason| *reason = "refused before a takeover".into());
        pack(&records).or_else(|| {
            // A backfill of their tables finds the refused rows again.
            for (_, letter) in Vec::from_iter(records.extract_if(.., |name, _| name.starts_with(LETTER))) {
                let view = records.get_mut(&format!("{VIEW}{}", letter["lane"].as_str()?));
                view.into_iter()
                    .filter(|view| view["owed"].is_null())
                    .for_each(|view| view["owed"] = json!(Cleanup::Guarded));
            }
            pack(&records)
        })
    }

    /// Whether the exported state has written with a later version than this store knows of.
    pub fn is_behind(&self, exported: &str) -> bool {
        let version = |records: &Records| records.get(VERSION).and_then(Value::as_u64);
        unpack(exported).is_some_and(|theirs| version(&theirs) > version(&self.records.lock()))
    }

    /// Replaces the records by another process's. Returns false if those are not in this release's format.
    pub fn import(&self, exported: &str) -> Result<bool> {
        let Some(theirs) = unpack(exported).filter(|theirs| theirs.get("format") == Some(&FORMAT.into())) else {
            return Ok(false);
        };
        let ours: Vec<String> = self.records.lock().keys().filter(|name| *name != HOLDER).cloned().collect();
        let removals = ours.into_iter().map(|name| (name, None));
        self.write(removals.chain(theirs.into_iter().map(|(name, value)| (name, Some(value))))).map(|()| true)
    }
}

/// The rules of the process that exported this.
pub fn published_rules(exported: &str) -> Option<RulesRecord> {
    serde_json::from_value(unpack(exported)?.remove(RULES)?).ok()
}

fn pack(records: &Records) -> Option<String> {
    let packed = zstd::bulk::compress(&serde_json::to_vec(records).ok()?, 1).ok()?;
    Some(BASE64_STANDARD.encode(packed)).filter(|text| text.len() <= MOST_BYTES)
}

fn unpack(exported: &str) -> Option<Records> {
    use std::io::Read;
    let packed = BASE64_STANDARD.decode(exported).ok()?;
    serde_json::from_reader(std::io::BufReader::new(zstd::Decoder::new(&packed[..]).ok()?.take(1 << 28))).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::put;

    /// The names in a standby's store after it has taken over from one with these records, and the store.
    fn taken_over(records: impl IntoIterator<Item = (String, Option<Value>)>) -> (Vec<String>, Records) {
        let (first, second) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let [active, standby] = [&first, &second].map(|directory| Store::open(directory.path()).unwrap().unwrap());
        active.write(records.into_iter().chain([put(CHECKPOINT, 1), put(HORIZON, 2)])).unwrap();
        standby.write([put(HORIZON, 0), put("letter/old", 0)]).unwrap();
        let holder = standby.get::<String>(HOLDER).unwrap();
        assert!(standby.import(&active.export().unwrap()).unwrap());
        assert_eq!(standby.get(HOLDER).unwrap(), holder);
        let records = standby.records.lock().clone();
        (records.keys().cloned().collect(), records)
    }

    #[test]
    fn an_import_keeps_the_holder_and_forgets_the_horizon() {
        assert_eq!(taken_over([put("letter/new", 1)]).0, [CHECKPOINT, "format", HOLDER, "letter/new"]);
    }

    #[test]
    fn letters_that_do_not_fit_become_a_backfill() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut key = || String::from_iter((0..400).map(|_| random.alphanumeric()));
        let letters = Vec::from_iter((0..2000).map(|_| put(format!("{LETTER}{}", key()), json!({ "lane": "t" }))));
        let (names, records) = taken_over(letters.into_iter().chain([put("lane/t", json!({ "owed": null }))]));
        assert_eq!(names, [CHECKPOINT, "format", HOLDER, "lane/t"]);
        assert_eq!(records["lane/t"]["owed"], "Guarded");
    }
}
