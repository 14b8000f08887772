//! Faults and limits of the machine that binlog2es runs on: its disk, file modes, descriptors and standard error.

mod connections;
mod full_disk;
mod logs;
mod permissions;
