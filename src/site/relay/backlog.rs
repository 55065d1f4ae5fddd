//! Counts the bytes that a sender has handed over and a stream has not yet taken.

use bytes::Bytes;
use tokio::sync::watch;

const LIMIT: usize = 4 << 20;

#[derive(Clone, Default)]
pub struct Backlog(watch::Sender<usize>);

struct Counted(Bytes, Backlog);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.0.send_modify(|count| *count -= self.0.len());
    }
}

impl Backlog {
    /// The same bytes, counted until they are dropped.
    pub fn count(&self, bytes: Bytes) -> Bytes {
        self.0.send_modify(|count| *count += bytes.len());
        Bytes::from_owner(Counted(bytes, self.clone()))
    }

    pub fn is_full(&self) -> bool {
        *self.0.borrow() > LIMIT
    }

    pub async fn room(&self) {
        let _ = self.0.subscribe().wait_for(|count| *count <= LIMIT).await;
    }
}
