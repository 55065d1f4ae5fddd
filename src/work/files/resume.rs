//! Takes up large files where a cut upload left them, whichever command that was.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sha1::{Digest, Sha1};

use super::Target;
use super::survey::Outgoing;
use crate::base::caller::Caller;
use crate::base::error::{Context, Result};
use crate::base::shell::assign;
use crate::base::timing;

/// A smaller file is sent again from its start.
const LARGE_BYTES: u64 = 8 << 20;

/// The name of a large file's partial upload on the cluster. It depends on the local path and the destination.
pub fn key(file: &Outgoing) -> Option<String> {
    (file.item.size >= LARGE_BYTES).then(|| {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let about = [host.as_bytes(), file.local.as_os_str().as_bytes(), file.key()].join(&0);
        blake3::hash(&about).to_hex()[..20].into()
    })
}

/// By key, how many bytes `stage` now has of each file. Only a part that is just like the start of
/// the local file counts: that may have changed, and a crash may have left holes in the part.
pub async fn offsets(
    files: &[Outgoing],
    stage: &str,
    busy: &[String],
    target: &Target<'_>,
    caller: &Caller,
) -> Result<HashMap<String, u64>> {
    let large: HashMap<_, _> =
        files.iter().filter_map(|file| Some((key(file)?, file.local.clone()))).collect();
    if large.is_empty() {
        return Ok(HashMap::new());
    }
    let mut script =
        assign("stage", stage) + &assign("busy", &busy.join(" ")) + include_str!("resume.sh");
    script.extend(large.keys().map(|key| format!("take_over {key}\n")));
    let parts = target.site.pool.run(caller, &script, timing::TRANSFER).await?.text("");
    let caller = caller.clone();
    let comparing = tokio::task::spawn_blocking(move || {
        let part = |line: &str| {
            let [key, size, sum] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
            let size = size.parse().ok()?;
            (hash_of_start(large.get(key)?, size, &caller)? == sum).then(|| (key.to_string(), size))
        };
        parts.lines().filter_map(part).collect()
    });
    comparing.await.context("comparing the files failed")
}

fn hash_of_start(path: &Path, size: u64, caller: &Caller) -> Option<String> {
    let (mut start, mut hasher, mut buffer) =
        (File::open(path).ok()?.take(size), Sha1::new(), vec![0; 1 << 20]);
    while start.limit() > 0 && !caller.is_gone() {
        let length = start.read(&mut buffer).ok().filter(|length| *length > 0)?;
        hasher.update(&buffer[..length]);
    }
    Some(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
