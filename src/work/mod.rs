//! What the daemon does for a request, and by itself: launching, watching and sending files.

pub mod allocation;
mod batch;
pub mod check;
pub mod claims;
pub mod clean;
pub mod discover;
pub mod files;
pub mod inside;
pub mod logs;
pub mod managed;
pub mod notify;
pub mod placement;
mod race;
pub mod services;
pub mod slurm_jobs;
pub mod storage;
pub mod usage;
