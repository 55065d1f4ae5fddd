//! Where Towline keeps things on this computer.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Error, Result};
use crate::base::text;

/// The most that a task, env, settings or sites file may hold.
const MAX_TEXT_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone)]
pub struct Paths {
    pub home: PathBuf,
}

impl Paths {
    pub fn from_env() -> Result<Self> {
        let stated =
            std::env::var_os("TOW_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let home = stated.or_else(|| Some(std::env::home_dir()?.join(".towline")));
        let home = home
            .ok_or_else(|| Error::new("no home directory is known").hint("set HOME or TOW_HOME"))?;
        Ok(Self { home: std::path::absolute(home).context("cannot tell where TOW_HOME is")? })
    }

    pub fn settings(&self) -> PathBuf {
        self.home.join("config.yaml")
    }

    pub fn sandbox(&self) -> PathBuf {
        self.home.join("local")
    }

    /// The sandbox's own sites file, which exists while it runs.
    pub fn sandbox_sites(&self) -> PathBuf {
        self.sandbox().join("ssh_config")
    }

    /// A file in the daemon's directory, which is made if need be.
    pub fn state(&self, name: &str) -> Result<PathBuf> {
        Ok(private_directory(self.home.join("state"))?.join(name))
    }

    pub fn socket(&self) -> Result<PathBuf> {
        Ok(short_directory(self.home.join("state"))?.join("daemon.sock"))
    }
}

/// `wanted`, or a stand-in under /tmp where its path is too long for a socket or too odd for
/// another program's configuration file.
pub fn short_directory(wanted: PathBuf) -> Result<PathBuf> {
    let path = wanted.as_os_str().as_encoded_bytes();
    if path.len() <= 70
        && path.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(byte))
    {
        return private_directory(wanted);
    }
    let hash = blake3::hash(path).to_hex();
    private_directory(format!("/tmp/towline-{}-{}", nix::unistd::geteuid(), &hash[..12]).into())
}

/// Makes sure that `path` is a directory that only this user can enter.
pub fn private_directory(path: PathBuf) -> Result<PathBuf> {
    let failed = || format!("cannot make the directory {}", path.display());
    let hint = "set TOW_HOME to a directory of your own";
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .context(failed())
        .map_err(|e| e.hint(hint))?;
    let found = fs::symlink_metadata(&path).context(failed())?;
    if found.uid() != nix::unistd::geteuid().as_raw() {
        return Err(Error::new(format!("{} belongs to another user", path.display())).hint(hint));
    }
    if found.mode() & 0o077 != 0 {
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).context(failed())?;
    }
    Ok(path)
}

/// Opens a file of the user's alone for appending, creating it if need be.
pub fn open_private(path: &Path) -> Result<File> {
    let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path);
    file.context(format_args!("cannot write {}", path.display()))
}

/// Gives a file new contents in one step. It keeps its mode, and a link to it stays a link.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    let real = fs::canonicalize(path)
        .or_else(|_| fs::read_link(path).map(|to| path.with_file_name("").join(to)))
        .unwrap_or(path.into());
    let write = || {
        let mut fresh = tempfile::NamedTempFile::new_in(real.parent().unwrap_or(path))?;
        std::io::Write::write_all(&mut fresh, contents)?;
        if let Ok(old) = fs::metadata(&real) {
            fresh.as_file().set_permissions(old.permissions())?;
        }
        fresh.as_file().sync_data()?;
        fresh.persist(&real).map(drop).map_err(|failure| failure.error)
    };
    write().context(format_args!("cannot write {}", path.display()))
}

/// The bytes of a small file, or `None` if there is no such file.
pub fn read_small(path: &Path) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::new(format!("cannot read {}: {error}", path.display()))
            .hint("check that it is a file, and that you may read it")),
        Ok(length) if length as u64 > MAX_TEXT_BYTES => {
            Err(Error::new(format!("{} is larger than the limit of 1 MiB", path.display()))
                .hint("keep data and long scripts in the workdir instead"))
        }
        Ok(_) => Ok(Some(bytes)),
    }
}

pub fn read_text(path: &Path) -> Result<Option<String>> {
    read_small(path)?.map(|bytes| text::decode(&bytes, &path.display().to_string())).transpose()
}

pub fn require_text(path: &Path) -> Result<String> {
    read_text(path)?.ok_or_else(|| {
        Error::new(format!("there is no file {}", path.display()))
            .hint("paths start from the current directory")
    })
}

pub fn user_name() -> String {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid)
        .ok()
        .flatten()
        .map_or_else(|| uid.to_string(), |user| user.name)
}

/// Random hexadecimal digits, at most 16. Tokens and keys are made of them, so nothing weaker may
/// stand in when the system has no randomness.
pub fn random_hex(digits: usize) -> String {
    let number = getrandom::u64().expect("the system gives no random numbers");
    format!("{number:016x}").chars().rev().take(digits).collect()
}
