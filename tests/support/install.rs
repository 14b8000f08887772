//! The cache of installed servers and template data folders.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nix::unistd::geteuid;

use super::{process, setting};

pub fn cache() -> &'static Path {
    static CACHE: LazyLock<PathBuf> = LazyLock::new(|| {
        let default = || std::env::temp_dir().join(format!("binlog2es-test-{}", geteuid()));
        let cache = std::path::absolute(setting("TEST_CACHE").map_or_else(default, PathBuf::from)).unwrap();
        fs::create_dir_all(&cache).unwrap();
        // Programs are run from here, and anyone can make a folder under the system's temporary one.
        let owner = fs::metadata(&cache).unwrap().uid();
        assert_eq!(owner, geteuid().as_raw(), "{cache:?} belongs to another user. Set TEST_CACHE to a folder of yours");
        cache
    });
    &CACHE
}

/// Keeps other threads and processes that ask for this name waiting, until it is dropped.
pub fn lock(name: &str) -> File {
    let file = File::create(cache().join(format!("{name}.lock"))).unwrap();
    file.lock().unwrap();
    file
}

/// The cached folder `name`, made by `build` unless an earlier build of it finished.
///
/// A conda prefix cannot be renamed into place, so a lock and a marker make the build atomic instead.
pub fn cached(name: &str, build: impl FnOnce(&Path)) -> PathBuf {
    let (folder, marker) = (cache().join(name), cache().join(format!("{name}.done")));
    let _lock = lock(name);
    if !(marker.exists() && folder.exists()) {
        let _ = fs::remove_file(&marker);
        let _ = fs::remove_dir_all(&folder);
        build(&folder);
        File::create(marker).unwrap();
    }
    folder
}

/// The prefix that holds a package from conda-forge.
pub fn conda(package: &str, version: &str, companions: &[&str]) -> PathBuf {
    cached(&format!("{package}-{version}"), |prefix| {
        let client = ["micromamba", "mamba", "conda"].into_iter().find_map(program).expect(
            "the test servers and tools come from conda-forge, and no conda client is on PATH. Install micromamba \
             (https://mamba.readthedocs.io)",
        );
        eprintln!("Installing {package} {version} into {}", prefix.display());
        let mut create = Command::new(client);
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
        create.arg(prefix).arg(format!("{package}={version}")).args(companions);
        process::run(create);
    })
}

/// Looks on PATH and in /usr/sbin, which Debian leaves off an ordinary user's PATH.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).chain(["/usr/sbin".into()]).map(|folder| folder.join(name)).find(|file| file.is_file())
}
