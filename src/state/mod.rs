//! The state that survives a restart: named JSON records in sled, with a format version.

mod database;
mod directory;
mod published;
mod records;
mod stored_layout;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::fault::Fault;
use database::{Database, OpenError};
use directory::{CHECKPOINT_MARKER, DAMAGED_DATABASE, DATABASE};
pub use published::published_rules;
pub use records::*;
pub use stored_layout::StoredLayout;

const FORMAT: u64 = 1;

pub type Records = BTreeMap<String, Value>;

/// Its locks are taken in the order of its fields.
pub struct Store {
    database: Mutex<Database>,
    /// A copy of every record. It is small: one record for each table, index and dead letter.
    records: Mutex<Records>,
    /// Changes that are in `records` but not yet in the database.
    unsaved: Mutex<sled::Batch>,
    directory: PathBuf,
    lock: File,
}

impl Store {
    /// Whether the directory holds a store, intact or not. It creates nothing.
    pub fn exists(directory: &Path) -> bool {
        // If the directory cannot be read, `open` gives the better error.
        [DATABASE, CHECKPOINT_MARKER].iter().any(|name| match fs::metadata(directory.join(name)) {
            Ok(_) => true,
            Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        })
    }

    /// Opens the store, or creates it. None if another process has locked the directory.
    ///
    /// On a full disk it may return a store that can be read but refuses every write.
    pub fn open(directory: &Path) -> Result<Option<Self>> {
        let Some(lock) = directory::lock(directory).map_err(|error| disk_fault(directory, error))? else {
            return Ok(None);
        };
        let opened = open_or_replace_database(directory);
        if let Err(error) = directory::make_private(directory) {
            tracing::warn!("cannot make the store in {} private: {error}", directory.display());
        }
        let (database, records) = opened?;
        let store = Self {
            database: Mutex::new(database),
            records: Mutex::new(records),
            unsaved: Mutex::default(),
            directory: directory.into(),
            lock,
        };
        match store.get::<u64>("format")? {
            Some(format) => ensure!(
                format == FORMAT,
                Fault::new(
                    format!("the store in {} has format {format}; this release reads {FORMAT}", directory.display()),
                    "run the release that wrote it, or a later one"
                )
            ),
            None => store.write([put("format", FORMAT), put(HOLDER, hex::encode(fastrand::u64(..).to_be_bytes()))])?,
        }
        Ok(Some(store))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Names the lock on the directory, among all locks on all hosts. Whoever had the same one before has ended.
    pub fn lock_identity(&self) -> Option<String> {
        let (boot, file) = (fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?, self.lock.metadata().ok()?);
        Some(format!("{}/{}/{}", boot.trim(), file.dev(), file.ino()))
    }

    /// Whether this directory once held a checkpoint, and holds none now.
    pub fn lost_checkpoint(&self) -> bool {
        !self.has(CHECKPOINT) && self.directory.join(CHECKPOINT_MARKER).exists()
    }

    pub fn has(&self, name: &str) -> bool {
        self.records.lock().contains_key(name)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.records.lock().get(name).map(|value| self.parse(name, value)).transpose()
    }

    /// The records whose name starts with `prefix`, each with the rest of its name.
    pub fn all<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<(String, T)>> {
        let records = self.records.lock();
        with_prefix(&records, prefix).map(|(name, value)| Ok((name.to_owned(), self.parse(name, value)?))).collect()
    }

    /// The number of records whose name starts with `prefix`, and the first `limit` of them.
    pub fn some<T: DeserializeOwned>(&self, prefix: &str, limit: usize) -> (usize, Vec<T>) {
        let records = self.records.lock();
        let first = with_prefix(&records, prefix).take(limit).filter_map(|(_, value)| T::deserialize(value).ok());
        (with_prefix(&records, prefix).count(), first.collect())
    }

    /// Stores or deletes the records atomically. Returns once they and all earlier changes are on disk.
    ///
    /// After one failure, every later call fails too.
    pub fn write(&self, changes: impl IntoIterator<Item = Update>) -> Result<()> {
        let mut database = self.database.lock();
        self.write_lazily(changes)?;
        let has_checkpoint = self.has(CHECKPOINT);
        let batch = std::mem::take(&mut *self.unsaved.lock());
        database.write(batch).map_err(|cause| disk_fault(&self.directory, cause))?;
        let marker = self.directory.join(CHECKPOINT_MARKER);
        if has_checkpoint && !marker.exists() {
            directory::create_private_file(&marker).map_err(|error| disk_fault(&self.directory, error))?;
        }
        Ok(())
    }

    /// Changes the records in memory, without waiting for the disk. The next [`Self::write`] saves them.
    pub fn write_lazily(&self, changes: impl IntoIterator<Item = Update>) -> Result<()> {
        let (mut records, mut unsaved) = (self.records.lock(), self.unsaved.lock());
        for (name, value) in changes {
            match value {
                Some(value) => {
                    unsaved.insert(name.as_bytes(), serde_json::to_vec(&value)?);
                    records.insert(name, value);
                }
                None => {
                    unsaved.remove(name.as_bytes());
                    records.remove(&name);
                }
            }
        }
        Ok(())
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, value: &Value) -> Result<T> {
        T::deserialize(value).map_err(|error| {
            let cause = format!("the store's record {name} cannot be read: {error}");
            Fault::new(cause, format!("delete {} to copy the tables again", self.directory.display())).into()
        })
    }
}

fn with_prefix<'a>(records: &'a Records, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a Value)> {
    records.range(prefix.to_owned()..).map_while(move |(name, value)| Some((name.strip_prefix(prefix)?, value)))
}

/// A damaged database is moved aside, and an empty one takes its place.
fn open_or_replace_database(directory: &Path) -> Result<(Database, Records), Fault> {
    let (path, damaged_path) = (directory.join(DATABASE), directory.join(DAMAGED_DATABASE));
    let mut opened = Database::open(&path);
    if let Err(OpenError::Damaged(damage)) = &opened {
        tracing::warn!("the store is damaged ({damage}); it is kept as {}", damaged_path.display());
        let _ = fs::remove_dir_all(&damaged_path);
        fs::rename(&path, &damaged_path).map_err(|error| disk_fault(directory, error))?;
        opened = Database::open(&path);
    }
    opened.map_err(|error| match error {
        OpenError::Disk(error) => disk_fault(directory, error),
        OpenError::Damaged(damage) => disk_fault(directory, damage),
    })
}

fn disk_fault(directory: &Path, cause: impl std::fmt::Display) -> Fault {
    Fault::new(
        format!("cannot use the state directory {}: {cause}", directory.display()),
        "make it writable, free some disk space, or give another --state",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_format_is_refused_and_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        Store::open(directory.path()).unwrap().unwrap().write([put("format", FORMAT + 1)]).unwrap();
        let refusal = Store::open(directory.path()).err().unwrap().to_string();
        assert!(refusal.contains("has format 2"), "{refusal}");
        assert!(!directory.path().join("sled.damaged").exists());
    }

    #[test]
    fn asking_whether_a_store_exists_creates_nothing() {
        let parent = tempfile::tempdir().unwrap();
        let directory = parent.path().join("state");
        assert!(!Store::exists(&directory) && !Store::exists(parent.path()));
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
        Store::open(&directory).unwrap();
        assert!(Store::exists(&directory));
        assert!(!Store::exists(&directory.join("lock")), "a file is not a store");
    }
}
