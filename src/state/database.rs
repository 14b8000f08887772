//! The sled database behind the store. It keeps a disk fault, such as a full disk, apart from damaged files.
//!
//! sled writes while it opens, even if the caller only reads, so each command can be the one that finds the disk full.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::panic::catch_unwind;
use std::path::Path;

use super::Records;

/// More than sled writes while it opens: the rest of one 512 KiB segment, and a snapshot.
const WRITE_TEST_BYTES: usize = 1 << 20;

pub enum Database {
    Open(sled::Db),
    /// Refuses every write, with this cause. A later write must not store a checkpoint without the records that an
    /// earlier write lost.
    Failed(String),
}

pub enum OpenError {
    /// The files may be intact, so they must be left as they are.
    Disk(io::Error),
    Damaged(String),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

impl Database {
    /// If the disk is full, the records are still returned where possible, with a database that refuses writes.
    pub fn open(path: &Path) -> Result<(Self, Records), OpenError> {
        let error = match load(path) {
            Ok((db, records)) => return Ok((Self::Open(db), records)),
            Err(OpenError::Disk(error)) => error,
            // sled reports some failed writes as corruption or as a panic.
            Err(damaged) => test_write(path).err().ok_or(damaged)?,
        };
        let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        let other_disks = ["/dev/shm".into(), std::env::temp_dir()];
        match other_disks.iter().filter(|_| is_full).find_map(|other_disk| read_copy(path, other_disk)) {
            Some(records) => Ok((Self::Failed(error.to_string()), records)),
            None => Err(error.into()),
        }
    }

    /// Applies the batch atomically, and returns once it is on disk.
    pub fn write(&mut self, batch: sled::Batch) -> Result<(), String> {
        let db = match self {
            Self::Open(db) => db,
            Self::Failed(cause) => return Err(cause.clone()),
        };
        let Err(error) = db.apply_batch(batch).and_then(|()| db.flush()) else { return Ok(()) };
        // Dropping sled flushes it. After a failed write, that can store half a batch or block for ever.
        std::mem::forget(std::mem::replace(self, Self::Failed(error.to_string())));
        Err(error.to_string())
    }
}

fn load(path: &Path) -> Result<(sled::Db, Records), OpenError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    remove_unfinished_snapshots(path)?;
    let read = || -> sled::Result<_> {
        let db = sled::Config::new().path(path).cache_capacity(1 << 20).flush_every_ms(None).open()?;
        let mut records = Records::new();
        for record in db.iter() {
            let (name, value) = record?;
            let value = serde_json::from_slice(&value).map_err(io::Error::from)?;
            records.insert(String::from_utf8_lossy(&name).into(), value);
        }
        Ok((db, records))
    };
    let loaded = catch_unwind(read);
    // Earlier releases do not remove them, and the user may go back to one.
    remove_unfinished_snapshots(path)?;
    match loaded {
        Ok(Ok(loaded)) => Ok(loaded),
        Ok(Err(sled::Error::Io(error)))
            if !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
        {
            Err(OpenError::Disk(error))
        }
        Ok(Err(error)) => Err(OpenError::Damaged(error.to_string())),
        Err(_) => Err(OpenError::Damaged("sled cannot read its files".into())),
    }
}

/// sled writes a snapshot under a temporary name, and then renames it. A full disk or a kill leaves that file half
/// written. sled 0.34 takes it for the newest snapshot at the next start, and reports corruption. The previous
/// snapshot and the log still hold everything.
fn remove_unfinished_snapshots(path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(path)? {
        let file = entry?.path();
        if file.extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(file)?;
        }
    }
    Ok(())
}

fn test_write(directory: &Path) -> io::Result<()> {
    // Random, because some file systems store zeros without using space.
    let mut bytes = vec![0; WRITE_TEST_BYTES];
    fastrand::fill(&mut bytes);
    let mut file = tempfile::tempfile_in(directory)?;
    file.write_all(&bytes)?;
    file.sync_all()
}

/// Reads the records from a private, temporary copy of the files.
fn read_copy(path: &Path, other_disk: &Path) -> Option<Records> {
    let temporary = tempfile::tempdir_in(other_disk).ok()?;
    let copy = temporary.path().join("copy");
    copy_tree(path, &copy).ok()?;
    load(&copy).ok().map(|(_, records)| records)
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(to)?;
    for entry in fs::read_dir(from)? {
        let (source, target) = entry.map(|entry| (entry.path(), to.join(entry.file_name())))?;
        if source.is_dir() { copy_tree(&source, &target)? } else { fs::copy(source, target).map(drop)? }
    }
    Ok(())
}
