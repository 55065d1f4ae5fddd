//! Towline runs SkyPilot tasks on Slurm. The interface is the program `tow`; see
//! `docs/architecture.md` for the map of these modules.

mod allocation;
mod api;
mod caller;
mod catalog;
mod check;
mod claims;
mod clean;
mod cli;
mod config;
mod daemon;
mod dashboard;
mod discover;
mod error;
mod gateway;
mod logs;
mod loopback;
mod managed;
mod paths;
mod place;
mod plan;
mod relay;
mod render;
mod sandbox;
mod services;
mod shell;
mod site;
mod slurm;
mod spawn;
mod store;
mod sync;
mod task;
mod text;
mod timing;
mod transport;
mod yaml;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The program's entry point, and no API.
#[doc(hidden)]
pub use cli::main;

/// A bug in one request must not take the lock away from all later ones.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
