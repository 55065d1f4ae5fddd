//! Keeps `clean` away from a directory on a cluster while a command of this daemon works on it.
//!
//! A directory is known by its own name, which is unique.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::base::locked;

pub type Claim = OwnedRwLockReadGuard<()>;

#[derive(Default)]
pub struct Claims(Mutex<HashMap<String, Weak<RwLock<()>>>>);

impl Claims {
    fn lock_of(&self, name: &str) -> Arc<RwLock<()>> {
        let mut all = locked(&self.0);
        all.retain(|_, lock| lock.strong_count() > 0);
        let lock = all.get(name).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(name.into(), Arc::downgrade(&lock));
        lock
    }

    /// Waits while the directory is being deleted.
    pub async fn for_use(&self, name: &str) -> Claim {
        self.lock_of(name).read_owned().await
    }

    /// `None` while the directory is in use.
    pub fn for_deleting(&self, name: &str) -> Option<OwnedRwLockWriteGuard<()>> {
        self.lock_of(name).try_write_owned().ok()
    }

    pub fn names(&self) -> Vec<String> {
        let all = locked(&self.0);
        all.iter()
            .filter(|(_, lock)| lock.strong_count() > 0)
            .map(|(name, _)| name.clone())
            .collect()
    }
}
