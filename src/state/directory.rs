//! The state directory: which of its entries are ours, and who may read them.
//!
//! Dead letters quote row values, so only the owner may read the store. The group may still enter the directory,
//! because it holds the control socket.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

pub const DATABASE: &str = "sled";
pub const DAMAGED_DATABASE: &str = "sled.damaged";
/// Created after the first checkpoint. It is outside sled, so it shows when sled has lost that checkpoint.
pub const CHECKPOINT_MARKER: &str = "has-checkpoint";
const LOCK: &str = "lock";
const CONTROL_SOCKET: &str = "control";

const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const STICKY: u32 = 0o1000;

/// Creates the directory if it is missing, and locks it. None if another process holds the lock.
pub fn lock(directory: &Path) -> io::Result<Option<File>> {
    if !directory.is_dir() {
        directory.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().recursive(true).mode(0o750).create(directory)?;
    }
    let lock = create_private_file(&directory.join(LOCK))?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// An existing file keeps its contents.
pub fn create_private_file(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

/// Removes other users' access to the store. It never grants access, and never changes a file that is not ours.
pub fn make_private(directory: &Path) -> io::Result<()> {
    let mut is_shared = false;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let Ok(metadata) = entry.metadata() else {
            is_shared = true;
            continue;
        };
        match entry.file_name().to_str() {
            Some(DATABASE | DAMAGED_DATABASE) if metadata.is_dir() => make_tree_private(&entry.path(), metadata.uid())?,
            // Ours are always empty.
            Some(LOCK | CHECKPOINT_MARKER) if metadata.is_file() && metadata.len() == 0 => {
                revoke(&entry.path(), &metadata, GROUP | OTHERS)?;
            }
            Some(CONTROL_SOCKET) if !metadata.is_file() && !metadata.is_dir() => {}
            _ => is_shared = true,
        }
    }
    let metadata = fs::metadata(directory)?;
    // The sticky bit marks a directory that is meant for all users, such as /tmp.
    if is_shared || metadata.mode() & STICKY != 0 {
        return Ok(());
    }
    match revoke(directory, &metadata, OTHERS) {
        // Another user owns the directory, as with a mounted volume. The store inside it is private already.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        result => result,
    }
}

fn make_tree_private(path: &Path, owner: u32) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    // A link's target is not ours. A file that root created in a service's store must stay readable for the service,
    // and the directory above it keeps other users out.
    if metadata.is_symlink() || metadata.uid() != owner {
        return Ok(());
    }
    revoke(path, &metadata, GROUP | OTHERS)?;
    if metadata.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| make_tree_private(&entry?.path(), owner))?;
    }
    Ok(())
}

fn revoke(path: &Path, metadata: &Metadata, bits: u32) -> io::Result<()> {
    if metadata.mode() & bits == 0 {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(metadata.mode() & !bits))
}
