//! What every layer needs: errors, quoting, text, time, paths, and the user on the other end.

pub mod caller;
pub mod deadline;
pub mod error;
pub mod inbox;
pub mod loopback;
pub mod paths;
pub mod shell;
pub mod spawn;
pub mod text;
pub mod timing;

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::runtime::{Handle, RuntimeFlavor};

/// A bug in one request must not take the lock away from all later ones.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs work that blocks. In the daemon, the other tasks go on meanwhile on another thread.
pub fn off_runtime<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|own| own.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}
