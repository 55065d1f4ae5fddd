//! Writes a file of Towline's own among gathered ones.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::tree::stamp;
use crate::base::error::{Context, Result};
use crate::store::{Manifest, Receipt, Store};

/// A receipt has this in the place of a stamp from the cluster. It equals none, so a download
/// replaces the file if the job comes to have one of that name.
const WRITTEN_HERE: &str = "written here";

/// Does nothing if there is no such folder, or if the name is taken by anything but an untouched
/// file that this function wrote.
pub fn write_beside(folder: &Path, name: &str, contents: &[u8], store: &Store) -> Result<()> {
    let Some(folder) = folder.canonicalize().ok().filter(|own| own.is_dir()) else { return Ok(()) };
    let path = folder.join(name);
    let failed = format!("cannot write {}", path.display());
    let receipt = |here: &fs::Metadata| Receipt { here: stamp(here), there: WRITTEN_HERE.into() };
    let (key, old) = (path.as_os_str().as_encoded_bytes(), fs::symlink_metadata(&path).ok());
    if let Some(old) = &old {
        let is_own = store.gathered(&folder)?.get(key) == Some(&receipt(old));
        if !is_own || fs::read(&path).context(&failed)? == contents {
            return Ok(());
        }
    }
    let mut fresh = tempfile::Builder::new()
        .prefix(".tow-gather-")
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(&folder)
        .context(&failed)?;
    fresh.write_all(contents).context(&failed)?;
    match if old.is_some() { fresh.persist(&path) } else { fresh.persist_noclobber(&path) } {
        Err(lost) if lost.error.kind() == ErrorKind::AlreadyExists => return Ok(()),
        placed => drop(placed.context(&failed)?),
    }
    let written = receipt(&fs::symlink_metadata(&path).context(&failed)?);
    store.record_gathered(&Manifest::from([(key.to_vec(), written)]), &[])
}
